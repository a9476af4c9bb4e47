"""Reads frames, and gathers them in batches."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from shiftplug._core.limits import check_memory
from shiftplug._data.frames.frame import Frame, Place, UnreadableFrame

BATCH_SIZE = 16  # half a second of video


@dataclass(frozen=True)
class Batch:
    places: list[Place]
    images: Tensor
    taken: int  # frames of the stream so far, with those that could not be read
    seconds: float  # spent in waiting for its frames, and in decoding them


def batches_of(
    frames: Iterable[Frame], size: int | None, skip: Callable[[UnreadableFrame], None], taken: int = 0
) -> Iterator[Batch]:
    """Without a `size`, frames that came in a batch stay in it. A change of shape ends a batch early."""
    held: list[Place] = []
    images: list[Tensor] = []
    started = time.perf_counter()

    def finished() -> Iterator[Batch]:
        nonlocal started
        if held:
            batch = Batch(held.copy(), torch.stack(images), taken, time.perf_counter() - started)
            held.clear()
            images.clear()
            yield batch
            started = time.perf_counter()

    for frame in frames:
        try:
            image = frame.read()
        except UnreadableFrame as error:
            skip(error)
        else:
            if images and image.shape != images[0].shape:
                yield from finished()
            if not images:
                check_memory((size or BATCH_SIZE, *image.shape), "a batch", "lower the batch size, or give a size")
            held.append(frame.place)
            images.append(image)
        taken += 1
        if frame.ends_batch if size is None and frame.ends_batch is not None else len(held) >= (size or BATCH_SIZE):
            yield from finished()
    yield from finished()
