"""Folders of class folders: which files count, what their labels are, and how an image is read."""

import copy
import unicodedata
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch
from natsort import natsort_keygen
from torch import Tensor

from shiftplug._core.errors import ShiftplugError
from shiftplug._data.arrays import MAX_LABEL
from shiftplug._data.image_set import ImageSet
from shiftplug._data.readers.image_files import open_image, read_image, usual_shape

_SUFFIXES = {".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
CLUTTER = {"__MACOSX", "__pycache__", "@eaDir"}


def visible(folder: Path) -> list[Path]:
    """A folder's entries in name order, without what operating systems and editors leave there."""
    return sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path.name not in CLUTTER)


def subfolders(folder: Path) -> list[Path]:
    return [path for path in visible(folder) if path.is_dir()]


def image_files(folder: Path) -> Iterator[Path]:
    """Every image below `folder`."""
    for path in visible(folder):
        if path.is_dir():
            yield from image_files(path)
        elif path.suffix.lower() in _SUFFIXES:
            yield path


def class_name(folder: Path) -> str:
    return unicodedata.normalize("NFC", folder.name)  # macOS spells accents in its own way


def number_classes(names: Iterable[str]) -> dict[str, int]:
    """The label of each class folder: its own number, its ImageNet index, or its place in name order."""
    ordered = sorted(set(names))
    if all(name.isdecimal() and int(name) <= MAX_LABEL for name in ordered):
        if len(set(map(int, ordered))) == len(ordered):
            return {name: int(name) for name in ordered}
    elif all(name[0] == "n" and name[1:].isdecimal() for name in ordered):
        from timm.data import ImageNetInfo  # slow to import

        indices = {wnid: index for index, wnid in enumerate(ImageNetInfo().label_names())}
        if indices.keys() >= set(ordered):
            return {name: indices[name] for name in ordered}
    return {name: label for label, name in enumerate(ordered)}


class FolderSet(ImageSet):
    """One folder of class folders. `numbers` also covers the classes that only its sibling sets have.

    `files` are paths within the folder; left out, they are all its images, class by class.
    """

    def __init__(self, folder: Path, numbers: dict[str, int], files: Sequence[str] | None = None) -> None:
        if files is None:
            classes = sorted(subfolders(folder), key=lambda sub: numbers[class_name(sub)])
            files = [file.relative_to(folder).as_posix() for sub in classes for file in image_files(sub)]
        if not files:
            raise ShiftplugError(f"{folder} has no images in class folders")
        labels = torch.tensor([numbers[class_name(Path(file.partition("/")[0]))] for file in files])
        names = {label: name for name, label in numbers.items()}
        super().__init__(labels, [names.get(label, str(label)) for label in range(max(names) + 1)], str(folder))
        self.folder, self.files, self.numbers = folder, files, numbers
        self._usual: list[tuple[int, tuple[int, int]]] = []  # found when first needed; all copies share it

    def labelled_for(self, outputs: int) -> Self:
        """A model with as many outputs as there are class folders was trained on just these, as 0, 1, 2, ..."""
        used = sorted(self.numbers.values())
        if len(used) == outputs:
            result = copy.copy(self)
            result.labels = torch.searchsorted(torch.tensor(used), self.labels)
            result.classes = [self.classes[label] for label in used]
            result.numbers = {name: label for label, name in enumerate(result.classes)}
            return result
        by_place = list(self.numbers.values()) == list(range(len(used))) and not self.classes[0].isdecimal()
        if len(used) < outputs and by_place:
            warnings.warn(
                f"the model has {outputs} classes but the data has {len(used)} class folders, which are "
                "labelled from 0 in name order; if that is wrong, name each folder by its label",
                stacklevel=1,
            )
        return self

    def read(self, rows: Tensor) -> Tensor:
        to = self.preprocessing
        if not (to.channels and to.size):
            self._usual[:] = self._usual or [usual_shape(self.folder / file for file in self.files)]
            to = replace(to, channels=to.channels or self._usual[0][0], size=to.size or self._usual[0][1])
        return torch.stack([read_image(self.folder / self.files[row], to) for row in rows.tolist()])

    def check(self, rows: Tensor) -> None:
        for row in rows.tolist():
            with open_image(self.folder / self.files[row]) as image:
                image.draft(None, (1, 1))  # a JPEG is read to its end, but decoded at an eighth of its size
                image.load()

    def order(self) -> Tensor:
        return torch.randperm(len(self))

    def frame_order(self) -> Tensor:
        """By name across the class folders; or, if a name comes twice, one folder after another as separate clips."""
        natural = natsort_keygen()
        paths = [file.rpartition(".")[0].split("/") for file in self.files]
        if all(path[-1].startswith(path[0]) and not path[0].isdecimal() for path in paths):  # as in cat/cat_17.png
            paths = [[*path[:-1], path[-1].removeprefix(path[0])] for path in paths]
        keys = [tuple(map(natural, path)) for path in paths]
        if len({key[1:] for key in keys}) == len(keys):
            keys = [key[1:] for key in keys]
        return torch.tensor(sorted(range(len(self)), key=keys.__getitem__))
