"""Reads frames, and gathers them in batches."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from shiftplug._core.limits import check_memory
from shiftplug._data.frames.frame import Frame, Pixels, Place, Sides, UnreadableFrame

BATCH_SIZE = 16  # half a second of video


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
    skip: Callable[[UnreadableFrame], None],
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
            skip(error)
            taken += error.count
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
        if frame.ends_batch if size is None and frame.ends_batch is not None else len(held) >= most:
            yield from finished()
    yield from finished()
