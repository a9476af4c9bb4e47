"""Takes whatever a caller passes as data: one of our sets, a pair of arrays, or any other Dataset."""

from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from shiftplug._core.errors import ShiftplugError
from shiftplug._core.limits import check_images
from shiftplug._data.arrays import ArraySet, as_images, as_labels, class_names, from_arrays
from shiftplug._data.image_set import ImageSet, as_float
from shiftplug._data.readers.image_files import as_bytes

Data = Dataset[Any] | tuple[Any, Any]


class UnclippedImages(Dataset[tuple[Tensor, int]]):
    """Synthetic images, which may leave the [0, 1] range that other images are held to."""

    images: Tensor
    labels: Tensor
    classes: list[str]


def as_image_set(data: Data) -> ImageSet:
    if isinstance(data, ImageSet):
        return data
    if isinstance(data, UnclippedImages):
        return ArraySet(data.images, data.labels, data.classes, type(data).__name__)
    if isinstance(data, tuple) and len(data) == 2:
        return from_arrays(*data, source="the data")
    if isinstance(data, str | dict) or not (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
        raise ShiftplugError(
            f"data must be a Dataset with a length, or (images, labels), not {type(data).__name__}; "
            "load_data reads names and paths"
        )
    return _UserDataset(data)


class _UserDataset(ImageSet):
    """A user's Dataset. It is read through once, to check it and learn its labels; no image is kept."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        source = f"the {type(dataset).__name__}"
        check_images(len(dataset), (), source)
        numbers, shapes, dtypes = [], set(), set()
        for row in range(len(dataset)):
            image, label = self._item(row)
            shapes.add(tuple(image.shape[1:]))
            dtypes.add(image.dtype)
            numbers.append(label.tolist() if isinstance(label, Tensor) else label)
        labels = as_labels(numbers, source)
        names = getattr(dataset, "classes", None)
        if names is not None and len(names) <= labels.max():  # a target transform has renumbered them
            names = None
        super().__init__(labels, class_names(names, labels, source), source)
        self.shapes, self.mixed = shapes, len(dtypes) > 1

    def _item(self, row: int) -> tuple[Tensor, Any]:
        item, source = self.dataset[row], f"item {row} of the {type(self.dataset).__name__}"
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise ShiftplugError(f"{source} is not an (image, label) pair")
        image = as_bytes(item[0]) if isinstance(item[0], Image.Image) else item[0]
        return as_images(image[None] if isinstance(image, Tensor) else np.asarray(image)[None], source), item[1]

    def check(self, rows: Tensor) -> None:
        if len({shape[:1] if self.preprocessing.size else shape for shape in self.shapes}) > 1:
            one, other = sorted(self.shapes)[:2]
            raise ShiftplugError(
                f"{self.origin['source']} has images of shape {one} and {other}; give it a transform to one shape"
            )

    def read(self, rows: Tensor) -> Tensor:
        self.check(rows)
        images = [self.resized(self._item(row)[0]) for row in rows.tolist()]
        mixed = self.mixed or len(self.shapes) > 1  # resizing gives floats
        return torch.cat([as_float(image) for image in images] if mixed else images)
