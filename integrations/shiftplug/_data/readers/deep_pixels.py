"""Images of more than eight bits: their true values, and which of those are black and white."""

import io
import sys
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from shiftplug._core.errors import ShiftplugError
from shiftplug._data.arrays import OVERSHOOT

Values = np.ndarray[Any, Any]
Range = tuple[float, float]

_NEARLY_BLACK_SHARE, _DARK_SHARE = 1 / 16, 1 / 4  # the brightest pixel, as a share of the range: 12 and 14 bits of 16
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def deep_values(image: Image.Image) -> Values | None:
    """The upright HW or HWC values of a file that was just opened, or None if its pixels are plain bytes."""
    tags = getattr(image, "tag_v2", {})
    signed = 2 in tags.get(ExifTags.Base.SampleFormat, ())
    if image.mode == "F" or image.mode.startswith("I") or (signed and image.mode == "L"):
        values = _upright(image)
        if image.mode == "L":  # Pillow ignores the sign of bytes, and takes all 32-bit integers for signed
            return values.view(np.int8)
        return values.view(np.uint32) if tags and not signed and values.dtype == np.int32 else values
    if image.mode in ("RGB", "RGBA") and (low := _low_bytes(image)) is not None:
        return _upright(image).astype(np.uint16) << 8 | _upright(low)
    return None


def _upright(image: Image.Image) -> Values:
    return np.asarray(ImageOps.exif_transpose(image))


def _low_bytes(image: Any) -> Image.Image | None:
    """Of 16-bit colour, Pillow keeps the high bytes. Told the other byte order, it keeps the low ones."""
    tiles = getattr(image, "tile", None) or []
    settings = [list(tile.args) if isinstance(tile.args, tuple) else [tile.args] for tile in tiles]
    if not (tiles and all(each and str(each[0])[:-1] in ("RGB;16", "RGBA;16", "RGBX;16") for each in settings)):
        return None
    image.fp.seek(0)
    twin: Any = Image.open(io.BytesIO(image.fp.read()))
    twin.tile = [
        tile._replace(args=(mode[:-1] + _OTHER_BYTE[mode[-1]], *rest))
        for tile, (mode, *rest) in zip(tiles, settings, strict=True)
    ]
    return twin


def as_eight_bits(values: Values, ends: Range) -> Image.Image:
    """NaN, which marks missing data, is black."""
    scaled = (np.nan_to_num(values.astype(np.float64), nan=ends[0]) - ends[0]) / (ends[1] - ends[0])
    if values.shape[2:] == (4,):
        scaled[..., 3] = values[..., 3] / 65535
    return Image.fromarray((scaled.clip(0, 1) * 255).round().astype(np.uint8))


def usual_range(images: Iterable[Values], source: str, *, strict: bool = True) -> Range:
    """Black and white for some images of one type. If no usual range fits them, refuse; or if not `strict`, warn."""
    low, high, kind = np.inf, -np.inf, np.dtype(np.float32)
    for values in images:
        colour, kind = values[..., :3] if values.ndim == 3 else values, values.dtype
        if (finite := colour[np.isfinite(colour)]).size:
            low, high = min(low, float(finite.min())), max(high, float(finite.max()))
        if kind.kind == "u" and kind.itemsize == 2 and high > _DARK_SHARE * 65535:
            break
    white = 65535 if kind.kind != "f" else 1 if high <= 1 + OVERSHOOT else 255
    slack = OVERSHOOT * white if kind.kind == "f" else 0
    inside = -slack <= low and high <= white + slack
    if inside and (high > _DARK_SHARE * white or high <= 0):
        return 0, white
    found = f"{source} has {kind.name} pixels from {low:g} to {high:g}"
    likely = f"0,{2 ** int(high).bit_length() - 1}" if kind.kind != "f" and low >= 0 else f"{low:g},{high:g}"
    way_out = f"give the values of black and white, as in --pixel-range {likely}" if strict else "scale it to bytes"
    looks = "clipped" if not inside else "dark" if high > _NEARLY_BLACK_SHARE * white else "nearly black"
    problem = f"{found}, which would be {looks} on the range from 0 to {white}; {way_out}"
    if strict and looks != "dark":
        raise ShiftplugError(problem)
    warnings.warn(problem, stacklevel=1)
    return 0, white
