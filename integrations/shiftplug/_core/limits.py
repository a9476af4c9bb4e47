"""The limits on what is asked for. Each is far above real use, and is checked before anything is allocated."""

import math
from collections.abc import Sequence

import psutil

from shiftplug._core.errors import ShiftplugError, whole_number

MAX_SIDE = 16_384  # pixels, of an array's images or of `size`
MAX_TRAINING_SIDE = 1024  # of images that are condensed, or that a network is trained on
MAX_IMAGES = 50_000_000  # in one set
MAX_IPC = 100_000
MEMORY_SHARE = 0.25  # of the machine's, for anything that is held whole: working on it takes a few copies


class TooLargeToTrain(ShiftplugError):
    """The images are too large to train on. The caller that catches this may add more advice."""


def check_ipc(ipc: object) -> int:
    if (count := whole_number("ipc", ipc)) > MAX_IPC:
        raise ShiftplugError(f"ipc is {count:,}, and the limit is {MAX_IPC:,}; lower it")
    return count


def check_images(count: int, sides: Sequence[int], source: str) -> None:
    if count > MAX_IMAGES:
        raise ShiftplugError(f"{source} has {count:,} images, and the limit is {MAX_IMAGES:,}; use a part of it")
    if (side := max(sides, default=0)) > MAX_SIDE:
        raise ShiftplugError(f"{source} has a side of {side:,} pixels, and the limit is {MAX_SIDE:,}; make it smaller")


def check_training_shape(shape: Sequence[int], source: str) -> None:
    """`shape` is (C, H, W)."""
    if max(shape[1:]) > MAX_TRAINING_SIDE:
        raise TooLargeToTrain(
            f"{source} has images of {shape[1]} x {shape[2]}, and the limit for condensing and scoring is "
            f"{MAX_TRAINING_SIDE:,} pixels a side; give a size, such as 64"
        )


def check_memory(shape: Sequence[int], what: str, advice: str, itemsize: int = 4) -> None:
    needed, most = math.prod(shape) * itemsize, MEMORY_SHARE * psutil.virtual_memory().total
    if needed > most:
        raise ShiftplugError(
            f"{what} would take {needed / 1e9:,.1f} GB, and the limit is {MEMORY_SHARE:.0%} of this machine's memory, "
            f"{most / 1e9:,.1f} GB; {advice}"
        )
