"""Decoding one image file, of any mode and orientation."""

import functools
import io
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from importlib.util import find_spec
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, ImageSequence, UnidentifiedImageError
from torch import Tensor

from shiftplug._core.errors import ShiftplugError, one_line
from shiftplug._core.files import PathLike
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._data.readers.deep_pixels import Range, Values, as_eight_bits, deep_values, usual_range
from shiftplug._data.spellings import USUAL_IMAGES, ending

_WAYS_TO_READ = dict.fromkeys(("heic", "heif", "hif"), 'pip install "shiftplug[heic]" reads them') | {
    "avif": "Pillow 11.3 or later reads them"
}
_DECODING_ERRORS = (OSError, SyntaxError, ValueError, TypeError, EOFError, RuntimeError, IndexError, struct.error)
_WITH_PAGES = ("GIF", "PNG", "WEBP", "AVIF", "TIFF")  # the further images of a JPEG or a HEIC are previews and maps
_PREVIEW_OR_MASK = 0b101  # in a TIFF page's NewSubfileType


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
    return torch.from_numpy(np.atleast_3d(np.array(to.resize(image)))).permute(2, 0, 1)


def read_image(image: PathLike | Image.Image, to: Preprocessing) -> Tensor:
    """One file or PIL image, as CHW bytes."""
    with nullcontext(image) if isinstance(image, Image.Image) else open_image(Path(image).expanduser()) as opened:
        return as_bytes(opened, to)
