"""The values of a mask that is a picture, of any mode."""

import numpy as np
from PIL import Image, ImageOps

from shiftplug._core.errors import ShiftplugError
from shiftplug._data.annotations.masks import Values, as_values, from_colours

_JPEG_NOISE = 48  # how far from black or white the compression of a binary mask may leave a pixel
_MIN_VISIBLE_GREY = 64  # greys below this are too dark to be meant for the eye


def mask_values(mask: Image.Image, name: str) -> Values:
    """The value of each pixel of a picture of any mode. That of a palette image is its index."""
    if mask.mode in ("RGB", "RGBA", "LA") and any(";16" in str(tile[3]) for tile in getattr(mask, "tile", ())):
        raise ShiftplugError(f"the mask {name} has several channels of 16 bits, which cannot be read; save it as grey")
    is_jpeg = mask.format in ("JPEG", "MPO")
    mask = ImageOps.exif_transpose(mask)
    if is_jpeg:
        return _black_and_white(np.asarray(mask.convert("L")), name)
    if mask.mode in ("P", "PA"):
        return _from_palette(mask)
    if mask.mode == "1":
        return np.asarray(mask.convert("L")) > 0
    if len(mask.getbands()) == 1:
        return as_values(np.asarray(mask), name)
    values = from_colours(np.asarray(mask.convert("RGB")))
    if "A" in mask.getbands() and np.ptp(values) == 0 and np.ptp(np.asarray(mask.getchannel("A"))) > 0:
        raise ShiftplugError(f"the mask {name} is drawn only in its transparency; save that channel as a grey PNG")
    return values


def _black_and_white(grey: Values, name: str) -> Values:
    unclear = (grey > _JPEG_NOISE) & (grey < 255 - _JPEG_NOISE)
    if unclear.mean() > 0.05 or 0 < grey.max() < 128:
        raise ShiftplugError(f"the mask {name} is a JPEG, which does not keep classes exactly; export the masks as PNG")
    return grey >= 128


def _from_palette(mask: Image.Image) -> Values:
    """Programs that shrink a grey PNG, and GIF, renumber its greys in a palette. Those greys are the values."""
    indices = np.asarray(mask.getchannel(0))
    palette = np.array(mask.getpalette("RGB") or [], dtype=np.uint8).reshape(-1, 3)
    if len(palette) <= indices.max() or (palette != palette[:, :1]).any():
        return indices
    greys, used = palette[:, 0], palette[np.unique(indices), 0]
    if len(set(used)) < len(used) or not ((greys < _MIN_VISIBLE_GREY) | (greys == 255)).all():
        return indices
    return greys[indices]
