"""Finds out what a name or a path holds, and opens the sets in it."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from natsort import natsorted

from shiftplug._errors import ShiftplugError, some
from shiftplug._files import PathLike
from shiftplug.data._folders import FolderSet, class_name, image_files, number_classes, subfolders, visible
from shiftplug.data._named import NAMES, load_named
from shiftplug.data._npz import read_npz
from shiftplug.data._official import FOLDERS
from shiftplug.data._preprocessing import Preprocessing, Size, as_size
from shiftplug.data._sets import ImageSet

_SPELLINGS = {"train": ("train", "training"), "test": ("test", "testing", "val", "valid", "validation")}


def load_data(
    data: PathLike, *, split: str = "train", root: PathLike | None = None, size: Size | None = None
) -> ImageSet:
    """One labelled Dataset, from a name, an `.npz`, a folder of class folders, or a folder of those.

    A lone `.npz` or folder of classes has no splits, and is returned whole. `root` is where named data sets
    are kept. `size` resizes and crops every image.
    """
    sides = as_size(size)
    if isinstance(data, str) and data in NAMES:
        loaded: ImageSet = load_named(data, split, root)
    else:
        parts, lone = _parts(data)
        name = next(iter(parts)) if lone else _find(split, parts)
        if name is None:
            raise ShiftplugError(f"{data} has no split {split!r}; it has {some(parts)}")
        loaded = parts[name]()
    if sides is not None:
        loaded.preprocessing = Preprocessing(size=sides)
        loaded.origin["size"] = list(sides)
    return loaded


def has_test_split(data: PathLike) -> bool:
    if isinstance(data, str) and data in NAMES:
        return True
    parts, lone = _parts(data)
    return not lone and _find("test", parts) is not None


def stream_parts(data: PathLike, root: PathLike | None) -> dict[str, Callable[[], ImageSet]]:
    """How to read each domain. Of data with a training and a test split, only the second is one."""
    if isinstance(data, str) and data in NAMES:
        return {data: partial(load_named, data, "test", root)}
    parts, _ = _parts(data)
    if _find("train", parts) and (test := _find("test", parts)):
        return {test: parts[test]}
    return parts


def _find(split: str, parts: dict[str, Callable[[], ImageSet]]) -> str | None:
    spellings = _SPELLINGS.get(split, (split.lower(),))
    return next((name for spelling in spellings for name in parts if name.lower() == spelling), None)


def _parts(data: PathLike) -> tuple[dict[str, Callable[[], ImageSet]], bool]:
    """How to read each set at a path, and whether the path is itself the only one."""
    if not isinstance(data, str | os.PathLike):
        raise ShiftplugError(f"data must be a name or a path, not {type(data).__name__}")
    path = Path(data).expanduser()
    if not data or not path.exists():
        names = f"{', '.join(NAMES)} or, as a stream, {', '.join(FOLDERS)}"
        raise ShiftplugError(f"data {str(data)!r} is neither a path that exists nor one of {names}")
    if not path.is_dir():
        return {path.stem: partial(read_npz, path)}, True

    files = [file for file in visible(path) if file.suffix.lower() == ".npz" and file.is_file()]
    folders = [folder for folder in subfolders(path) if any(image_files(folder))]
    classes = [folder for folder in folders if not any(any(image_files(sub)) for sub in subfolders(folder))]
    # A class may keep some of its images in subfolders. One that keeps them all there looks like a domain.
    sets = files + [f for f in folders if not (classes and any(file.parent == f for file in image_files(f)))]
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
        parts[name] = partial(FolderSet, part, numbers) if part.is_dir() else partial(read_npz, part)
    return parts, False
