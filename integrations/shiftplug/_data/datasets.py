"""Takes whatever a caller passes as data: one of our sets, a pair of arrays, or any other Dataset."""

from collections.abc import Iterator, Mapping
from itertools import chain, islice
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
from shiftplug._data.labels import Labels
from shiftplug._data.load import load_data, require_classes
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._data.readers import hugging_face
from shiftplug._data.readers.image_files import as_bytes
from shiftplug._data.spellings import FILE_COLUMNS, LABEL_COLUMNS, MASK_COLUMNS, best_columns

Data = Dataset[Any] | tuple[Any, Any]
Items = Iterator[tuple[Tensor, Any]]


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
        if not _starts_with_a_target(data[1]):
            return from_arrays(*data, source="the data")
        if len(data[0]) != len(data[1]):
            raise ShiftplugError(f"the data has {len(data[0])} images but {len(data[1])} masks or dicts of boxes")
        return _AnnotatedDataset(pairs := StackDataset(*data), _items(pairs, "the data"), masks, "the data")
    if hugging_face.has_stored_images(data):
        return load_data(data)
    if isinstance(data, dict) and hugging_face.is_dataset(data):
        raise ShiftplugError(f"a DatasetDict has several splits; choose one, as in data[{next(iter(data), 'train')!r}]")
    if isinstance(data, str | dict) or not (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
        raise ShiftplugError(
            f"data must be a Dataset with a length, or (images, labels), not {type(data).__name__}; "
            "load_data reads names and paths"
        )
    check_images(len(data), (), source := f"the {type(data).__name__}")
    items = _items(data, source)
    first = list(islice(items, 1))  # it is not read twice, since a Dataset may draw random numbers
    if first and _is_a_target(first[0][1]):
        return _AnnotatedDataset(data, chain(first, items), masks, source)
    return _UserDataset(data, chain(first, items), source)


def _is_a_target(label: Any) -> bool:
    return is_mask(label) or are_boxes(label)


def _starts_with_a_target(labels: Any) -> bool:
    is_listed = isinstance(labels, list | tuple) or getattr(labels, "ndim", 0) > 2
    return is_listed and len(labels) > 0 and _is_a_target(labels[0])


class _UserDataset(ImageSet):
    """A user's Dataset. It is read through once, to check it and learn its labels; no image is kept."""

    def __init__(self, dataset: Any, items: Items, source: str) -> None:
        self.dataset = dataset
        numbers, shapes, dtypes = [], set(), set()
        for image, label in items:
            shapes.add(tuple(image.shape[1:]))
            dtypes.add(image.dtype)
            numbers.append(label.tolist() if isinstance(label, Tensor) else label)
        names = hugging_face.label_names(dataset) or getattr(dataset, "classes", None)
        if as_names(numbers) is None and names is not None:
            read = as_labels(numbers, source)
            listed = getattr(dataset, "targets", read) if getattr(dataset, "target_transform", None) else read
            if len(names) <= read.max() or not np.array_equal(listed, read):
                names = None  # a target transform has renumbered them
        labels = read_labels(numbers, names, source)
        super().__init__(labels.values, labels.classes, source, labels.numbers)
        self.findings = Findings("a Dataset")
        self.shapes, self.mixed = shapes, len(dtypes) > 1

    def check(self, rows: Tensor) -> None:
        if len({shape[:1] if self.preprocessing.size else shape for shape in self.shapes}) > 1:
            one, other = sorted(self.shapes)[:2]
            raise ShiftplugError(
                f"{self.origin['source']} has images of shape {one} and {other}; give it a transform to one shape"
            )

    def uniform_size(self) -> tuple[int, int] | None:
        first, *others = {(height, width) for _, height, width in self.shapes}
        return None if others else first

    def stored_images(self, rows: Tensor) -> Iterator[np.ndarray[Any, Any]]:
        return (_item(self.dataset, row, self.origin["source"])[0][0].permute(1, 2, 0).numpy() for row in rows.tolist())

    def read(self, rows: Tensor) -> Tensor:
        self.check(rows)
        images = [self.resized(_item(self.dataset, row, self.origin["source"])[0]) for row in rows.tolist()]
        mixed = self.mixed or len(self.shapes) > 1  # resizing gives floats
        return torch.cat([as_float(image) for image in images] if mixed else images)


class _AnnotatedDataset(ImageSet):
    """A user's Dataset of images with masks or boxes. It is read through to check it; no image or mask is kept."""

    def __init__(self, dataset: Any, items: Items, options: MaskOptions, source: str) -> None:
        super().__init__(torch.zeros(len(dataset), dtype=torch.long), [], source)
        self.dataset, self.findings = dataset, Findings("a Dataset")
        sizes, boxes, has_masks = [], [], False
        for row, (image, target) in enumerate(items):
            sizes.append((image.shape[2], image.shape[3]))
            if not (has_masks := has_masks or (row == 0 and is_mask(target))):
                boxes.append(as_boxes(target, f"item {row} of {source}"))
        names = as_names(getattr(dataset, "classes", None)) or []
        if has_masks:
            masks = MasksInMemory(lambda row: _pair(dataset, row, source)[1], sizes, source, names, options)
            self.annotate(masks)
            self.origin |= masks.record
            self.findings = Findings("a Dataset", notes=masks.notes)
        else:
            self.annotate(Boxes(boxes, dict(enumerate(names)), sizes))

    def check(self, rows: Tensor) -> None:
        assert self.annotations is not None
        self.annotations.check(rows)

    def read(self, rows: Tensor) -> Tensor:
        source = self.origin["source"]
        return stacked(
            [as_float(self.resized(_item(self.dataset, row, source)[0]))[0] for row in rows.tolist()], source
        )


def _items(dataset: Any, source: str) -> Items:
    return (_item(dataset, row, source) for row in range(len(dataset)))


def _item(dataset: Any, row: int, source: str) -> tuple[Tensor, Any]:
    """The image, as a batch of one, and its label."""
    image, label = _pair(dataset, row, source)
    image = as_bytes(image, Preprocessing()) if isinstance(image, Image.Image) else image
    batch = image[None] if isinstance(image, Tensor) else np.asarray(image)[None]
    return as_images(batch, f"item {row} of {source}"), label


def _pair(dataset: Any, row: int, source: str) -> tuple[Any, Any]:
    item = dataset[row]
    if isinstance(item, Mapping):
        item = _pair_in(item, f"item {row} of {source}")
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise ShiftplugError(f"item {row} of {source} is not an (image, label) pair")
    return item[0], item[1]


def _pair_in(item: Mapping[str, Any], source: str) -> tuple[Any, Any]:
    keys = [str(key) for key in item]
    pixels = [key for key in keys if not isinstance(item[key], str | int)]
    images, labels = best_columns(pixels, [{"pixelvalues"}, *FILE_COLUMNS]), best_columns(keys, LABEL_COLUMNS)
    if len(images) == 1 and "boxes" in keys and "labels" in keys:
        return item[images[0]], item
    labels = labels or best_columns(keys, MASK_COLUMNS)
    if len(images) != 1 or len(labels) != 1:
        raise ShiftplugError(f"{source} has the keys {short_list(keys)}; call its image 'image' and its label 'label'")
    return item[images[0]], item[labels[0]]
