"""Takes whatever a caller passes as data: one of our sets, a pair of arrays, or any other Dataset."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, StackDataset

from shiftplug._core.errors import ShiftplugError, short_list
from shiftplug._core.limits import check_images
from shiftplug._data.annotations.boxes import Boxes, are_boxes, as_boxes
from shiftplug._data.annotations.masks import MaskOptions, Masks, MasksInMemory, is_mask
from shiftplug._data.arrays import ArraySet, as_images, as_labels, as_names, from_arrays, read_labels
from shiftplug._data.image_set import Findings, ImageSet, as_float, stacked
from shiftplug._data.labels import Labels, no_labels
from shiftplug._data.load import load_data, require_classes
from shiftplug._data.preprocessing import Preprocessing, Values
from shiftplug._data.readers import hugging_face
from shiftplug._data.readers.image_files import as_bytes
from shiftplug._data.spellings import FILE_COLUMNS, LABEL_COLUMNS, MASK_COLUMNS, best_columns

Data = Dataset[Any] | tuple[Any, Any]


class UnclippedImages(Dataset[tuple[Tensor, int]]):
    """Synthetic images, which may leave the [0, 1] range that other images are held to."""

    images: Tensor
    labels: Tensor
    classes: list[str]


def as_image_set(data: Data, masks: MaskOptions | None = None) -> ImageSet:
    """`masks` is for arrays or a Dataset that have them."""
    found = _as_image_set(data, masks or MaskOptions())
    if masks and masks.given and (found is data or not isinstance(found.annotations, Masks)):
        raise ShiftplugError("mask_map and ignore are for a path, arrays or a Dataset of your own that has masks")
    return found


def as_classified(data: Data) -> ImageSet:
    """For work that needs a class for each image."""
    found = as_image_set(data)
    require_classes(found.annotations.task if found.annotations else None, found.origin["source"])
    return found


def _as_image_set(data: Any, masks: MaskOptions) -> ImageSet:
    if isinstance(data, ImageSet):
        return data
    if isinstance(data, UnclippedImages):
        return ArraySet(data.images, Labels(data.labels, data.classes), type(data).__name__)
    if isinstance(data, tuple) and len(data) == 2:
        images, labels = data
        is_listed = isinstance(labels, list | tuple) or getattr(labels, "ndim", 0) > 2
        if not (is_listed and len(labels) and (is_mask(labels[0]) or are_boxes(labels[0]))):
            return from_arrays(images, labels, source="the data")
        if len(images) != len(labels):
            raise ShiftplugError(f"the data has {len(images)} images but {len(labels)} masks or dicts of boxes")
        return _UserDataset(StackDataset(images, labels), masks, "the data")
    if hugging_face.has_stored_images(data):
        return load_data(data)
    if isinstance(data, dict) and hugging_face.is_dataset(data):
        raise ShiftplugError(f"a DatasetDict has several splits; choose one, as in data[{next(iter(data), 'train')!r}]")
    if isinstance(data, str | dict) or not (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
        raise ShiftplugError(
            f"data must be a Dataset with a length, or (images, labels), not {type(data).__name__}; "
            "load_data reads names and paths"
        )
    return _UserDataset(data, masks, f"the {type(data).__name__}")


class _UserDataset(ImageSet):
    """A user's Dataset. It is read through once, to check it and learn its labels; no image or mask is kept."""

    def __init__(self, dataset: Any, options: MaskOptions, source: str) -> None:
        check_images(len(dataset), (), source)
        self.dataset, self.shapes, self.dtypes = dataset, set[tuple[int, ...]](), set[torch.dtype]()
        targets, sizes, has_masks, has_boxes = list[Any](), [], False, False
        for row in range(len(dataset)):
            image, target = _item(dataset, row, source)
            self.shapes.add(tuple(image.shape[1:]))
            self.dtypes.add(image.dtype)
            if row == 0:
                has_masks, has_boxes = is_mask(target), are_boxes(target)
            if has_masks or has_boxes:
                sizes.append((image.shape[2], image.shape[3]))
            if has_boxes:
                targets.append(as_boxes(target, f"item {row} of {source}"))
            elif not has_masks:
                targets.append(target.tolist() if isinstance(target, Tensor) else target)
        labels = no_labels(len(dataset)) if sizes else _labels_of(dataset, targets, source)
        super().__init__(labels.values, labels.classes, source, labels.numbers)
        self.findings, names = Findings("a Dataset"), as_names(getattr(dataset, "classes", None)) or []
        if has_masks:
            masks = MasksInMemory(lambda row: _pair(dataset, row, source)[1], sizes, source, names, options)
            self.annotate(masks)
            self.origin, self.findings = self.origin | masks.record, Findings("a Dataset", notes=masks.notes)
        elif has_boxes:
            self.annotate(Boxes(targets, dict(enumerate(names)), sizes))

    def check(self, rows: Tensor) -> None:
        if self.annotations is not None:
            self.annotations.check(rows)
        elif len({shape[:1] if self.preprocessing.size else shape for shape in self.shapes}) > 1:
            one, other = sorted(self.shapes)[:2]
            raise ShiftplugError(
                f"{self.origin['source']} has images of shape {one} and {other}; give it a transform to one shape"
            )

    def uniform_size(self) -> tuple[int, int] | None:
        first, *others = {(height, width) for _, height, width in self.shapes}
        return None if others else first

    def stored_images(self, rows: Tensor) -> Iterator[Values]:
        return (image[0].permute(1, 2, 0).numpy() for image in self._images(rows))

    def read(self, rows: Tensor) -> Tensor:
        if self.annotations is None:
            self.check(rows)
        images = [self.resized(image)[0] for image in self._images(rows)]
        mixed = len(self.dtypes) > 1 or len(self.shapes) > 1  # resizing gives floats
        return stacked(list(map(as_float, images)) if mixed else images, self.origin["source"])

    def _images(self, rows: Tensor) -> Iterator[Tensor]:
        return (_item(self.dataset, row, self.origin["source"])[0] for row in rows.tolist())


def _labels_of(dataset: Any, given: list[Any], source: str) -> Labels:
    names = hugging_face.label_names(dataset) or getattr(dataset, "classes", None)
    if as_names(given) is None and names is not None:
        read = as_labels(given, source)
        listed = getattr(dataset, "targets", read) if getattr(dataset, "target_transform", None) else read
        if len(names) <= read.max() or not np.array_equal(listed, read):
            names = None  # a target transform has renumbered them
    return read_labels(given, names, source)


def _item(dataset: Any, row: int, source: str) -> tuple[Tensor, Any]:
    """The image, as a batch of one, and its label."""
    image, label = _pair(dataset, row, source)
    image = as_bytes(image, Preprocessing()) if isinstance(image, Image.Image) else image
    batch = image[None] if isinstance(image, Tensor) else np.asarray(image)[None]
    return as_images(batch, f"item {row} of {source}"), label


def _pair(dataset: Any, row: int, source: str) -> tuple[Any, Any]:
    item = dataset[row]
    if isinstance(item, tuple | list) and len(item) >= 2:
        return item[0], item[1]
    if not isinstance(item, Mapping):
        raise ShiftplugError(f"item {row} of {source} is not an (image, label) pair")
    keys = [str(key) for key in item]
    pixels = [key for key in keys if not isinstance(item[key], str | int)]
    images = best_columns(pixels, [{"pixelvalues"}, *FILE_COLUMNS])
    labels = best_columns(keys, [*LABEL_COLUMNS, *MASK_COLUMNS])
    if len(images) == 1 and "boxes" in keys and "labels" in keys:
        return item[images[0]], item
    if len(images) != 1 or len(labels) != 1:
        way_out = "call its image 'image' and its label 'label'"
        raise ShiftplugError(f"item {row} of {source} has the keys {short_list(keys)}; {way_out}")
    return item[images[0]], item[labels[0]]
