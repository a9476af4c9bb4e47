"""Real images, decoded once so that training can read them quickly and often."""

from itertools import chain

import torch
from torch import Tensor

from shiftplug._core.limits import check_training_shape
from shiftplug._core.random_state import seeded
from shiftplug._data.arrays import ArraySet
from shiftplug._data.disk_array import DiskArray, piece_rows, store_rows
from shiftplug._data.image_set import ImageSet


def training_shape(data: ImageSet) -> tuple[int, ...]:
    """An image's (C, H, W). Images too large to train a network on are refused. Reads one."""
    check_training_shape((1, *(data.preprocessing.size or (1, 1))), data.origin["source"])
    with seeded(0):  # a user's Dataset may draw random numbers
        shape = tuple(data.read(torch.tensor([0])).shape[1:])
    check_training_shape(shape, data.origin["source"])
    return shape


def decode_rows(data: ImageSet, rows: Tensor) -> tuple[Tensor | DiskArray, Tensor]:
    """An array that holds the images of `rows`, and their rows in it. An array that needs no resizing is not copied."""
    if isinstance(data, ArraySet) and data.preprocessing.size in (None, tuple(data.stored.shape[2:])):
        return data.stored, rows
    first, rest = data.read(rows[:1]), rows[1:]
    pieces = map(data.read, rest.split(piece_rows(first.shape[1:])) if len(rest) else ())
    return store_rows(chain([first], pieces), len(rows)), torch.arange(len(rows))
