"""Decoding one image file, of any mode, bit depth and orientation."""

import functools
import io
import struct
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, ImageSequence, UnidentifiedImageError
from torch import Tensor

from shiftplug._core.errors import ShiftplugError, one_line
from shiftplug._core.files import PathLike
from shiftplug._data.preprocessing import OVERSHOOT, Preprocessing, Range, Values
from shiftplug._data.spellings import USUAL_IMAGES, ending

_DARK_SHARE = 1 / 4  # the brightest pixel, as a share of the range: 14 bits of 16
_RARE_SHARE = 1 / 20  # of the images of a set
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_WAYS_TO_READ = dict.fromkeys(("heic", "heif", "hif"), 'pip install "shiftplug[heic]" reads them')
_WAYS_TO_READ["avif"] = "Pillow 11.3 or later reads them"
_DECODING_ERRORS = (OSError, SyntaxError, ValueError, TypeError, EOFError, RuntimeError, IndexError, struct.error)
_WITH_PAGES = ("GIF", "PNG", "WEBP", "AVIF", "TIFF")  # the further images of a JPEG or a HEIC are previews and maps
_PREVIEW_OR_MASK = 0b101  # in a TIFF page's NewSubfileType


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


@functools.cache
def _register_plugins() -> None:
    if find_spec("pillow_heif"):
        import_module("pillow_heif").register_heif_opener()


def why_unreadable(name: str) -> str | None:
    """For a file with one of `IMAGE_ENDINGS`: None if it can be read, or else the way to read it."""
    if (kind := ending(name)) in USUAL_IMAGES:
        return None
    _register_plugins()
    if kind in _WAYS_TO_READ and Image.registered_extensions().get(f".{kind}") in Image.OPEN:
        return None
    return f".{kind} images: {_WAYS_TO_READ.get(kind, 'convert them to PNG or TIFF')}"


@contextmanager
def open_image(file: Path | bytes, name: str | None = None) -> Iterator[Image.Image]:
    _register_plugins()
    try:
        # Given a path, Pillow maps a raw TIFF into memory, and garbles one that is rotated.
        with io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as opened, Image.open(opened) as image:
            yield image
    except ShiftplugError:
        raise
    except UnidentifiedImageError as error:
        raise ShiftplugError(f"cannot read the image {name or file!s}: it is damaged, or of an unknown kind") from error
    except (*_DECODING_ERRORS, Image.DecompressionBombError) as error:
        raise ShiftplugError(f"cannot read the image {name or file!s}: {one_line(error)}") from error


def pages(image: Image.Image) -> Iterator[Image.Image]:
    """`image` at each frame of its animation, or at each of its pages."""
    for page in ImageSequence.Iterator(image):
        is_preview = getattr(page, "tag_v2", {}).get(ExifTags.Base.NewSubfileType, 0) & _PREVIEW_OR_MASK
        if not (is_preview or (page.info.get("default_image") and page.tell() == 0)):
            yield page


def has_pages(image: Image.Image) -> bool:
    """Whether a file that was just opened holds several frames."""
    if image.format not in _WITH_PAGES or not getattr(image, "is_animated", False):
        return False
    several = len(list(islice(pages(image), 2))) == 2
    image.seek(0)
    return several


def is_grey(image: Image.Image) -> bool:
    return image.mode in ("1", "L", "LA", "F") or image.mode.startswith("I")


def upright_size(image: Image.Image) -> tuple[int, int]:
    """The height and width, from the header."""
    turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    return image.size if turned and image.format != "TIFF" else (image.height, image.width)  # Pillow turns a TIFF's


def size_and_orientation(path: Path) -> tuple[tuple[int, int], int]:
    """An image's upright height and width, and its EXIF orientation, which is 1 if it is stored upright."""
    with open_image(path) as image:
        if ending(path.name) == "png":  # its tags may follow its pixels
            image.load()
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return upright_size(image), orientation if orientation in range(2, 9) else 1


def _on_background(image: Image.Image) -> Image.Image:
    """White, as in a viewer; but black under a drawing that is all white."""
    layer = image.convert("RGBA")
    shown = Image.alpha_composite(Image.new("RGBA", image.size, "white"), layer)
    if np.asarray(shown).min() == 255 and layer.getchannel("A").getbbox():
        return Image.alpha_composite(Image.new("RGBA", image.size, "black"), layer)
    return shown


def as_bytes(image: Image.Image, to: Preprocessing, range_of: Callable[[Values], Range] = usual_range) -> Tensor:
    """A PIL image of any mode, turned upright, as CHW bytes. `range_of` gives black and white for deep pixels."""
    mode = "L" if to.channels == 1 or (to.channels is None and is_grey(image)) else "RGB"
    values = deep_values(image)
    if values is not None:
        image = as_eight_bits(values, range_of(values))
    elif image.getexif().get(ExifTags.Base.Orientation, 1) != 1:  # each step would copy a large image
        image = ImageOps.exif_transpose(image)
    image = _on_background(image) if image.has_transparency_data else image
    image = image if image.mode == mode else image.convert(mode)
    return torch.from_numpy(np.stack([np.asarray(band) for band in to.resize(image).split()]))


def read_image(image: PathLike | Image.Image, to: Preprocessing) -> Tensor:
    """One file or PIL image, as CHW bytes."""
    with nullcontext(image) if isinstance(image, Image.Image) else open_image(Path(image).expanduser()) as opened:
        return as_bytes(opened, to)
