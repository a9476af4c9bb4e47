"""`load_data`: one set of labelled images, from a name or a path."""

from collections.abc import Sequence
from typing import Any

from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import PathLike
from shiftplug._data.image_set import ImageSet
from shiftplug._data.layouts.layout import read_layout
from shiftplug._data.parts import ReadOptions
from shiftplug._data.preprocessing import Preprocessing, Size, as_size


def load_data(
    data: PathLike | Any,
    *,
    split: str = "train",
    root: PathLike | None = None,
    size: Size | None = None,
    holdout: float | None = None,
    layout: str | None = None,
    labels: PathLike | None = None,
    file_column: str | None = None,
    label_column: str | None = None,
    pixel_range: Sequence[float] | None = None,
) -> ImageSet:
    """Open one set of labelled images.

    The layout is worked out. Where it has two readings, the error names the argument that decides.

    Args:
        data: A name, such as "mnist" or "cifar10"; a folder of class folders, or of images and a table of labels; such
            a table; an `.npz` or parquet file; a folder with one of those for each split; or a Hugging Face Dataset.
        split: "train" or "test", which also finds "val". Data that has no splits is returned whole.
        root: Where named data sets are kept, and downloaded to.
        size: One side, or height and width, to resize and crop every image to.
        holdout: About this share of the training images becomes the test split. An image's pixels decide its side.
        layout: What the subfolders are: "classes" or "domains"; or "table", if the labels are in one.
        labels: The table of labels for a folder, if it lies elsewhere or is one of several.
        file_column: The table's column of images. Without a header, its number from 1.
        label_column: Its column of labels.
        pixel_range: The values that are black and white, for images that are not bytes: (0, 4095) for 12 bits.

    Returns:
        A Dataset of float (C, H, W) images on the [0, 1] scale, and labels. It also has `labels` and `classes`.

    Example:
        >>> photos = shiftplug.load_data("photos/", split="test", size=4)
        >>> photos.classes, photos[0][0].shape
        (['ant', 'bee', 'cat'], torch.Size([3, 4, 4]))
    """
    sides = as_size(size)
    options = ReadOptions(
        holdout=holdout,
        layout=layout,
        labels=labels,
        file_column=file_column,
        label_column=label_column,
        pixel_range=pixel_range,
    )
    found = read_layout(data, options, root)
    require_classes(found.task, found.source)
    loaded = found.open_split(split)
    if sides is not None:
        loaded = loaded.with_preprocessing(Preprocessing(size=sides))
        loaded.origin["size"] = list(sides)
    return loaded


def require_classes(task: str | None, source: str) -> None:
    if task is not None:
        raise ShiftplugError(
            f"{source} has no labels for whole images, but {'masks' if task == 'segmentation' else 'boxes'}; "
            "load_data, condensing and scoring need a class for each image, and load_domains and evaluate read this"
        )


def has_test_split(data: PathLike, options: ReadOptions | None = None) -> bool:
    layout = read_layout(data, options or ReadOptions(), None)
    return not layout.is_one_set and len(layout.of_split("test")) == 1
