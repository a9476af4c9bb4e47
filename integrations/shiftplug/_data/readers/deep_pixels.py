"""Images of more than eight bits: their true values, and which of those are black and white."""

import io
import sys
import warnings
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from shiftplug._core.errors import ShiftplugError
from shiftplug._data.arrays import OVERSHOOT

Values = np.ndarray[Any, Any]
Range = tuple[float, float]

_DARK_SHARE = 1 / 4  # the brightest pixel, as a share of the range: 14 bits of 16
_RARE_SHARE = 1 / 20  # of the images of a set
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
    twin.seek(image.tell())
    twin.tile = [
        tile._replace(args=(mode[:-1] + _OTHER_BYTE[mode[-1]], *rest))
        for tile, (mode, *rest) in zip(tiles, settings, strict=True)
    ]
    return twin


def as_eight_bits(values: Values, ends: Range) -> Image.Image:
    """NaN, which marks missing data, is black."""
    scaled = np.subtract(values, ends[0], dtype=np.result_type(values, np.float32))
    scaled *= 255 / (ends[1] - ends[0])
    if values.shape[2:] == (4,):
        scaled[..., 3] = values[..., 3] / 257
    return Image.fromarray(np.fmax(scaled, 0, out=scaled).clip(max=255, out=scaled).round(out=scaled).astype(np.uint8))


class Ranges:
    """Gives black and white: one range for a set's images of a type, so that a dark one stays darker than the rest.

    `sample` gives the `deep_values` of the set's images, or of enough of them.
    """

    def __init__(self, given: Range | None, source: str, sample: Callable[[], Iterable[Values | None]]) -> None:
        self.given, self.source, self.sample = given, source, sample
        self._found: dict[str, Range] = {}

    def __call__(self, values: Values) -> Range:
        if self.given is None and values.dtype.name not in self._found:
            if not values.any():  # an empty frame is black on any usual range, and tells nothing of the others
                return 0, 1
            self._found[values.dtype.name] = usual_range(values, self.sample(), self.source)
        return self.given or self._found[values.dtype.name]


def usual_range(first: Values, images: Iterable[Values | None] = (), source: str | None = None) -> Range:
    """Black and white for `first`, and for the `images` of its type. It refuses if no usual range fits them.

    Without a `source`, the image is of no set, and there is no flag to advise.
    """
    low, high, kind, alike, others = np.inf, -np.inf, first.dtype, -1, 0
    for values in chain([first], images):
        if values is None or values.dtype.name != kind.name:
            others += 1
            continue
        colour, alike = values[..., :3] if values.ndim == 3 else values, alike + bool(values.any())
        if (finite := colour[np.isfinite(colour)]).size:
            low, high = min(low, float(finite.min())), max(high, float(finite.max()))
        if kind.name == "uint16" and high > _DARK_SHARE * 65535:
            break
    white = 65535 if kind.kind != "f" else 1 if high <= 1 + OVERSHOOT else 255
    slack = OVERSHOOT * white if kind.kind == "f" else 0
    inside = -slack <= low and high <= white + slack
    if inside and (high > _DARK_SHARE * white or high <= 0):
        return 0, white
    found = f"{source or 'the image'} has {kind.name} pixels from {low:g} to {high:g}"
    if kind.name == "uint16" and others > 1 and alike <= max(1, _RARE_SHARE * others):
        warnings.warn(f"{found} in a few images; they are read as dark, as a viewer shows them", stacklevel=1)
        return 0, white
    likely = f"0,{2 ** int(high).bit_length() - 1}" if kind.kind != "f" and low >= 0 else f"{low:g},{high:g}"
    way_out = f"give black and white, as in --pixel-range {likely}" + f", or 0,{white} if it is that dark" * inside
    looks = "nearly black" if inside else "clipped"
    raise ShiftplugError(
        f"{found}, which would be {looks} on the range from 0 to {white}; {way_out if source else 'scale it to bytes'}"
    )
