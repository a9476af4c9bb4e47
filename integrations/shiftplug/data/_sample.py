"""`sample_images`: a few of a user's images, with or without labels, as a model takes them."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shiftplug._errors import whole_number
from shiftplug._runtime import seeded
from shiftplug.data._arrays import from_arrays
from shiftplug.data._folders import FolderSet, class_name, image_files
from shiftplug.data._load import load_data
from shiftplug.data._preprocessing import Preprocessing
from shiftplug.data._sets import ImageSet
from shiftplug.data._wrap import as_image_set


def sample_images(data: Any, model: nn.Module, count: int, *, seed: int = 0) -> Tensor:
    """Up to `count` images drawn from `data`, as a float NCHW batch, resized as `model.preprocessing` asks.

    `data` is a folder of images, an array of them, a Dataset, or what `load_data` reads, of which the training split.
    """
    count = whole_number("count", count)
    with seeded(seed):
        images = _opened(data).for_model(getattr(model, "preprocessing", Preprocessing()))
        return images.batch(torch.randperm(len(images))[:count])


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
