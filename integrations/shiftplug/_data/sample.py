"""`sample_images`: a few of a user's images, with or without labels, as a model takes them."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shiftplug._core.errors import whole_number
from shiftplug._core.random_state import new_generator, seeded
from shiftplug._data.arrays import from_arrays
from shiftplug._data.datasets import as_image_set
from shiftplug._data.image_set import ImageSet
from shiftplug._data.load import load_data
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._data.readers.folders import FolderSet, class_name, image_files


def sample_images(data: Any, model: nn.Module, count: int, *, seed: int = 0) -> Tensor:
    """Draw a few of a user's images, with or without labels, at the size that a model takes.

    Args:
        data: A folder of images, an array of them, a Dataset, or what `load_data` reads, of which the training split.
        model: Its `preprocessing`, if it has one, gives the size.
        count: The most images to draw.
        seed: The same seed gives the same images. The global generators are seeded only to read a user's Dataset.

    Returns:
        Floats (N, C, H, W) on the [0, 1] scale.

    Example:
        >>> sample_images("photos/", model, 5).shape
        torch.Size([5, 3, 8, 8])
    """
    count = whole_number("count", count)
    may_draw = not isinstance(data, Tensor | np.ndarray | str | os.PathLike | tuple | ImageSet)  # a user's Dataset
    with seeded(seed) if may_draw else nullcontext():
        images = _opened(data).for_model(getattr(model, "preprocessing", Preprocessing()))
        return images.batch(torch.randperm(len(images), generator=None if may_draw else new_generator(seed))[:count])


def _opened(data: Any) -> ImageSet:
    if isinstance(data, Tensor | np.ndarray):
        return from_arrays(data, np.zeros(data.shape[:1], dtype=int), source="the images")
    if not isinstance(data, str | os.PathLike):
        return as_image_set(data)
    folder = Path(data).expanduser().resolve()
    files = list(image_files(folder)) if data and folder.is_dir() else []
    if not any(file.parent == folder for file in files):
        return load_data(data)
    return FolderSet(folder.parent, {class_name(folder): 0}, [f.relative_to(folder.parent).as_posix() for f in files])
