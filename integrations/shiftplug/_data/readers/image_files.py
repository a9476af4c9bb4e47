"""Decoding one image file, of any mode and orientation."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from shiftplug._core.errors import ShiftplugError, one_line
from shiftplug._core.files import PathLike
from shiftplug._data.preprocessing import Preprocessing


def _is_grey(image: Image.Image) -> bool:
    return image.mode in ("1", "L", "LA") or image.mode.startswith("I")


def _converted(image: Image.Image, channels: int | None) -> Image.Image:
    mode = "L" if channels == 1 or (channels is None and _is_grey(image)) else "RGB"
    if image.mode.startswith("I"):  # 16 bits, which Pillow would clip rather than scale
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    return (image.convert("RGBA") if image.mode == "P" else image).convert(mode)


def as_bytes(image: Image.Image, to: Preprocessing | None = None) -> Tensor:
    """A PIL image of any mode as CHW bytes."""
    to = to or Preprocessing()
    return torch.from_numpy(np.atleast_3d(np.array(to.resize(_converted(image, to.channels))))).permute(2, 0, 1)


@contextmanager
def open_image(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise ShiftplugError(f"cannot read the image {path}: {one_line(error)}") from error


def read_image(image: PathLike | Image.Image, to: Preprocessing) -> Tensor:
    """A file or a PIL image, turned upright, as CHW bytes."""
    with nullcontext(image) if isinstance(image, Image.Image) else open_image(Path(image).expanduser()) as opened:
        return as_bytes(ImageOps.exif_transpose(opened), to)


def usual_shape(files: Iterable[Path]) -> tuple[int, tuple[int, int]]:
    """One channel if every image is grey, or else three; and the commonest height and width."""
    sizes: Counter[tuple[int, int]] = Counter()
    grey = True
    for file in files:
        with open_image(file) as image:
            turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            sizes[image.size if turned else (image.height, image.width)] += 1
            grey &= _is_grey(image)
    return 1 if grey else 3, sizes.most_common(1)[0][0]
