"""The frames of a stream, each known by its place before it is read, and their batches."""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, NoReturn

import torch
from PIL import Image
from torch import Tensor

from shiftplug._core.errors import ShiftplugError
from shiftplug._core.limits import check_memory
from shiftplug._core.runtime import read_ahead
from shiftplug._data.image_files import as_bytes, upright_size
from shiftplug._data.image_set import as_float
from shiftplug._data.preprocessing import Preprocessing, Range, Values

Sides = tuple[int, int]  # height and width

BATCH_SIZE = 16  # half a second of video
_PIXELS_AHEAD = 2**20  # 20 frames of 224 x 224, so more than a batch
RANGE_SAMPLE = 256  # frames from which the range of deep pixels is found


class UnreadableFrame(ShiftplugError):
    """The stream goes on without it."""


@dataclass(frozen=True)
class Place:
    file: str | None  # None for an image that came from memory
    number: int  # from 0, in its video, its folder or its iterable
    seconds: float | None = None  # from the start of its video; or Unix time, if it is live
    is_page: bool = False  # one of several frames in an image file


class Pixels(NamedTuple):
    image: Tensor  # float CHW at the model's size
    size: Sides  # the frame's own, when upright


@dataclass(frozen=True)
class Frame:
    place: Place
    read: Callable[[], Pixels]  # it may raise UnreadableFrame
    ends_batch: bool | None = None  # None unless it came in a batch
    count: int = 1  # a damaged stretch of a video stands for more
    is_newest: bool = False  # of a live stream, whose next frame is not waited for


def pixels_of(image: Image.Image, to: Preprocessing, range_of: Callable[[Values], Range]) -> Pixels:
    pixels = as_float(as_bytes(image, to, range_of))
    return Pixels(pixels, (pixels.shape[1], pixels.shape[2]) if to.size is None else upright_size(image))


def unreadable(file: str | None, number: int, why: str, count: int = 1) -> Frame:
    def read() -> NoReturn:
        raise UnreadableFrame(why)

    return Frame(Place(file, number), read, count=count)


def decoded_ahead(frames: Iterator[Frame], to: Preprocessing) -> Iterator[Frame]:
    def decoded(frame: Frame) -> Frame:
        with suppress(UnreadableFrame):  # it is raised again in its turn
            return replace(frame, read=partial(Pixels, *frame.read()))
        return frame

    fitting = _PIXELS_AHEAD // math.prod(to.size) if to.size else 1
    return read_ahead(map(decoded, frames), min(max(fitting, 1), 2 * BATCH_SIZE))


@dataclass(frozen=True)
class Batch:
    places: list[Place]
    images: Tensor
    sizes: list[Sides]  # each frame's own
    taken: int  # frames of the stream so far, with those that could not be read
    seconds: float  # spent in waiting for its frames, and in decoding them


def batches_of(
    frames: Iterable[Frame],
    size: int | None,
    skip: Callable[[UnreadableFrame, int], None],
    taken: int = 0,
    usual: Callable[[Place, Tensor], int] = lambda *_: BATCH_SIZE,
) -> Iterator[Batch]:
    """Without a `size`, frames that came in a batch stay in it. A change of shape ends a batch early.

    Other batches then have the `usual` size for their first image.
    """
    held: list[Place] = []
    read: list[Pixels] = []
    most = 0
    started = time.perf_counter()

    def finished() -> Iterator[Batch]:
        nonlocal started
        if held:
            images, sizes = torch.stack([each.image for each in read]), [each.size for each in read]
            batch = Batch(held.copy(), images, sizes, taken, time.perf_counter() - started)
            held.clear()
            read.clear()
            yield batch
            started = time.perf_counter()

    for frame in frames:
        try:
            pixels = frame.read()
        except UnreadableFrame as error:
            skip(error, frame.count)
            taken += frame.count
        else:
            if read and pixels.image.shape != read[0].image.shape:
                yield from finished()
            if not read:
                asked = time.perf_counter()
                most = size or usual(frame.place, pixels.image)
                started += time.perf_counter() - asked  # that was not reading
                check_memory((most, *pixels.image.shape), "a batch", "lower the batch size, or give a size")
            held.append(frame.place)
            read.append(pixels)
            taken += 1
        is_full = frame.ends_batch if size is None and frame.ends_batch is not None else len(held) >= most
        if is_full or frame.is_newest:
            yield from finished()
    yield from finished()
