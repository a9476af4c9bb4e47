"""Images that stay in an `.npy` file, so that a stream's memory does not grow with its domains."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shiftplug._core.errors import ShiftplugError, one_line
from shiftplug._data.image_set import ImageSet


def memory_map(path: Path) -> NDArray[Any]:
    """The array, unread. Drop it after each use: the pages of a lasting map would count as memory."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # NumPy has several, by where the file is damaged
        raise ShiftplugError(f"cannot read {path} as a whole .npy array: {one_line(error)}") from error


class NpySet(ImageSet):
    """The NHWC images of a file, from row `start` on."""

    def __init__(self, path: Path, labels: Tensor, classes: Sequence[str], source: str, start: int = 0) -> None:
        super().__init__(labels, classes, source)
        self.path, self.start = path, start

    def read(self, rows: Tensor) -> Tensor:
        images = memory_map(self.path)[self.start + rows.numpy() % len(self)]
        return self.resized(torch.from_numpy(images).permute(0, 3, 1, 2).contiguous())
