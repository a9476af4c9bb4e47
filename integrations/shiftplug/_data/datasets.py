"""Takes whatever a caller passes as data: one of our sets, a pair of arrays, or any other Dataset."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from shiftplug._core.errors import ShiftplugError, short_list
from shiftplug._core.limits import check_images
from shiftplug._data.arrays import ArraySet, as_images, as_labels, as_names, from_arrays, read_labels
from shiftplug._data.image_set import Findings, ImageSet, as_float
from shiftplug._data.labels import Labels
from shiftplug._data.load import load_data
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._data.readers import hugging_face
from shiftplug._data.readers.image_files import as_bytes
from shiftplug._data.spellings import FILE_COLUMNS, LABEL_COLUMNS, best_columns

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
        return ArraySet(data.images, Labels(data.labels, data.classes), type(data).__name__)
    if isinstance(data, tuple) and len(data) == 2:
        return from_arrays(*data, source="the data")
    if hugging_face.has_stored_images(data):
        return load_data(data)
    if isinstance(data, dict) and hugging_face.is_dataset(data):
        raise ShiftplugError(f"a DatasetDict has several splits; choose one, as in data[{next(iter(data), 'train')!r}]")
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
        names = hugging_face.label_names(dataset) or getattr(dataset, "classes", None)
        if as_names(numbers) is None and names is not None and len(names) <= as_labels(numbers, source).max():
            names = None  # a target transform has renumbered them
        labels = read_labels(numbers, names, source)
        super().__init__(labels.values, labels.classes, source, labels.numbers)
        self.findings = Findings("a Dataset")
        self.shapes, self.mixed = shapes, len(dtypes) > 1

    def _item(self, row: int) -> tuple[Tensor, Any]:
        item, source = self.dataset[row], f"item {row} of the {type(self.dataset).__name__}"
        if isinstance(item, Mapping):
            item = _pair_in(item, source)
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise ShiftplugError(f"{source} is not an (image, label) pair")
        image = as_bytes(item[0], Preprocessing()) if isinstance(item[0], Image.Image) else item[0]
        return as_images(image[None] if isinstance(image, Tensor) else np.asarray(image)[None], source), item[1]

    def check(self, rows: Tensor) -> None:
        if len({shape[:1] if self.preprocessing.size else shape for shape in self.shapes}) > 1:
            one, other = sorted(self.shapes)[:2]
            raise ShiftplugError(
                f"{self.origin['source']} has images of shape {one} and {other}; give it a transform to one shape"
            )

    def uniform_size(self) -> tuple[int, int] | None:
        first, *others = {(height, width) for _, height, width in self.shapes}
        return None if others else first

    def read(self, rows: Tensor) -> Tensor:
        self.check(rows)
        images = [self.resized(self._item(row)[0]) for row in rows.tolist()]
        mixed = self.mixed or len(self.shapes) > 1  # resizing gives floats
        return torch.cat([as_float(image) for image in images] if mixed else images)


def _pair_in(item: Mapping[str, Any], source: str) -> tuple[Any, Any]:
    keys = [str(key) for key in item]
    pixels = [key for key in keys if not isinstance(item[key], str | int)]
    images, labels = best_columns(pixels, [{"pixelvalues"}, *FILE_COLUMNS]), best_columns(keys, LABEL_COLUMNS)
    if len(images) != 1 or len(labels) != 1:
        raise ShiftplugError(f"{source} has the keys {short_list(keys)}; call its image 'image' and its label 'label'")
    return item[images[0]], item[labels[0]]
