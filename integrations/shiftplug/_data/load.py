"""Finds out what a name or a path holds, and opens the sets in it."""

import os
from collections.abc import Callable, Iterable
from functools import partial
from importlib import import_module
from pathlib import Path

from natsort import natsorted

from shiftplug._core.errors import ShiftplugError, short_list
from shiftplug._core.files import PathLike
from shiftplug._data.image_set import ImageSet
from shiftplug._data.preprocessing import Preprocessing, Size, as_size
from shiftplug._data.readers import READERS, npz
from shiftplug._data.readers.folders import FolderSet, class_name, image_files, number_classes, subfolders, visible
from shiftplug._data.readers.named import NAMED_SETS, load_named

_SPELLINGS = {"train": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}


def load_data(
    data: PathLike, *, split: str = "train", root: PathLike | None = None, size: Size | None = None
) -> ImageSet:
    """Open one set of labelled images.

    Args:
        data: A name, such as "mnist" or "cifar10"; an `.npz` with `images` and `labels`; a folder of class folders;
            or a folder that has one of those for each split.
        split: "train" or "test", which also finds "val". Data that has no splits is returned whole.
        root: Where named data sets are kept, and downloaded to.
        size: One side, or height and width, to resize and crop every image to.

    Returns:
        A Dataset of float (C, H, W) images on the [0, 1] scale, and labels. It also has `labels` and `classes`.

    Example:
        >>> photos = shiftplug.load_data("photos/", split="test", size=4)
        >>> photos.classes, photos[0][0].shape
        (['ant', 'bee', 'cat'], torch.Size([3, 4, 4]))
    """
    sides = as_size(size)
    if isinstance(data, str) and data in NAMED_SETS:
        loaded: ImageSet = load_named(data, split, root)
    else:
        parts, lone = _parts(data)
        name = next(iter(parts)) if lone else _find(split, parts)
        if name is None:
            raise ShiftplugError(f"{data} has no split {split!r}; it has {short_list(parts)}")
        loaded = parts[name]()
    if sides is not None:
        loaded.preprocessing = Preprocessing(size=sides)
        loaded.origin["size"] = list(sides)
    return loaded


def has_test_split(data: PathLike) -> bool:
    if isinstance(data, str) and data in NAMED_SETS:
        return True
    parts, lone = _parts(data)
    return not lone and _find("test", parts) is not None


def stream_parts(
    data: PathLike, root: PathLike | None, other_names: Iterable[str]
) -> dict[str, Callable[[], ImageSet]]:
    """How to read each domain. Of data with a training and a test split, only the second is one.

    `other_names` are those that the caller reads itself, for the message about an unknown name.
    """
    if isinstance(data, str) and data in NAMED_SETS:
        return {data: partial(load_named, data, "test", root)}
    parts, _ = _parts(data, other_names)
    if _find("train", parts) and (test := _find("test", parts)):
        return {test: parts[test]}
    return parts


def _find(split: str, parts: dict[str, Callable[[], ImageSet]]) -> str | None:
    spellings = _SPELLINGS.get(split, (split.lower(),))
    return next((name for spelling in spellings for name in parts if name.lower() == spelling), None)


def _reader(path: Path) -> Callable[[], ImageSet] | None:
    """How to read `path` as one set, if a reader knows its format."""
    modules = (import_module(f"shiftplug._data.readers.{name}") for name in READERS)
    return next((partial(module.read, path) for module in modules if module.reads(path)), None)


def _parts(data: PathLike, other_names: Iterable[str] = ()) -> tuple[dict[str, Callable[[], ImageSet]], bool]:
    """How to read each set at a path, and whether the path is itself the only one."""
    if not isinstance(data, str | os.PathLike):
        raise ShiftplugError(f"data must be a name or a path, not {type(data).__name__}")
    path = Path(data).expanduser()
    if not data or not path.exists():
        names = ", ".join([*NAMED_SETS, *other_names])
        raise ShiftplugError(f"data {str(data)!r} is neither a path that exists nor one of {names}")
    if (read := _reader(path)) or not path.is_dir():
        return {path.stem: read or partial(npz.read, path)}, True  # an .npz may have any name

    readers = {entry: read for entry in visible(path) if (read := _reader(entry))}
    folders = [folder for folder in subfolders(path) if folder not in readers and any(image_files(folder))]
    classes = [folder for folder in folders if not any(any(image_files(sub)) for sub in subfolders(folder))]
    # A class may keep some of its images in subfolders. One that keeps them all there looks like a domain.
    sets = list(readers) + [f for f in folders if not (classes and any(file.parent == f for file in image_files(f)))]
    if classes and sets:
        raise ShiftplugError(
            f"{path} mixes class folders, such as {classes[0].name!r}, with whole sets, such as {sets[0].name!r}"
        )
    if classes:
        numbers = number_classes(map(class_name, subfolders(path)))
        return {path.resolve().name: partial(FolderSet, path, numbers)}, True
    if not sets:
        raise ShiftplugError(f"{path} has no .npz file, and no images inside class folders")

    # One numbering for all, so that a set that lacks a class keeps the labels of the others.
    numbers = number_classes(class_name(sub) for folder in folders for sub in subfolders(folder))
    parts: dict[str, Callable[[], ImageSet]] = {}
    for part in natsorted(sets, key=lambda part: part.name if part.is_dir() else part.stem):
        name = part.name if part.is_dir() else part.stem
        if name in parts:
            raise ShiftplugError(f"{path} has two sets called {name!r}")
        parts[name] = readers.get(part) or partial(FolderSet, part, numbers)
    return parts, False
