"""One frame of a stream, which is known by its place before it is decoded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from PIL import Image
from torch import Tensor

from shiftplug._core.errors import ShiftplugError
from shiftplug._data.image_set import as_float
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._data.readers.deep_pixels import Range, Values
from shiftplug._data.readers.image_files import as_bytes, upright_size

Sides = tuple[int, int]  # height and width

RANGE_SAMPLE = 256  # frames from which the range of deep pixels is found


class UnreadableFrame(ShiftplugError):
    """The stream goes on without it."""

    count = 1  # a damaged stretch of a video has more


@dataclass(frozen=True)
class Place:
    file: str | None  # None for an image that came from memory
    number: int  # from 0, in its video, its folder or its iterable
    seconds: float | None = None  # from the start of its video
    is_page: bool = False  # one of several frames in an image file


class Pixels(NamedTuple):
    image: Tensor  # float CHW at the model's size
    size: Sides  # the frame's own, when upright


@dataclass(frozen=True)
class Frame:
    place: Place
    read: Callable[[], Pixels]  # it may raise UnreadableFrame
    ends_batch: bool | None = None  # None unless it came in a batch


def pixels_of(image: Image.Image, to: Preprocessing, range_of: Callable[[Values], Range]) -> Pixels:
    pixels = as_float(as_bytes(image, to, range_of))
    return Pixels(pixels, (pixels.shape[1], pixels.shape[2]) if to.size is None else upright_size(image))


def unreadable(file: str | None, number: int, why: str, count: int = 1) -> Frame:
    def read() -> NoReturn:
        error = UnreadableFrame(why)
        error.count = count
        raise error

    return Frame(Place(file, number), read)
