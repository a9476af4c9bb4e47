"""A folder of class folders, or of images with no labels, as one set."""

from collections import Counter
from pathlib import Path

import torch

from shiftplug._core.errors import ShiftplugError, short_list
from shiftplug._data.image_set import Findings
from shiftplug._data.labels import Labels, class_name, from_names, number_classes
from shiftplug._data.layouts.listing import HARMLESS, LINKED, Folder
from shiftplug._data.readers.image_files import Range
from shiftplug._data.readers.pictures import ClassFolderSet, FileSet
from shiftplug._data.spellings import is_wrapper, lies_beside_images

LOOSE = "images outside the class folders"


def classes_in(folder: Folder) -> dict[str, Folder]:
    """Its class folders by name. An empty one keeps its label; one that only holds other files is no class."""
    found: dict[Path, Folder] = {}
    for sub in sorted(folder.entries.folders, key=lambda sub: sub.is_link):  # a link yields to its target
        if sub.has_images or not (sub.entries.others and _is_never_a_class(sub.name)):
            found.setdefault(sub.real, sub)
    named = {class_name(sub.name): sub for sub in found.values()}
    if len(named) < len(found):
        raise ShiftplugError(f"{folder.path} has two class folders whose names differ only in how an accent is stored")
    return named


def _is_never_a_class(name: str) -> bool:
    return lies_beside_images(name) or is_wrapper(name) or name.lower() in ("meta", "metadata", "splits", "lists")


def list_classes(folder: Folder) -> tuple[list[str], Labels, Counter[str]]:
    """The paths of the images, class by class; their labels; and what was skipped."""
    classes = classes_in(folder)
    skipped = folder.own_skipped() + Counter({LOOSE: len(folder.entries.images)})
    skipped[LINKED] += sum(sub.is_link for sub in set(folder.entries.folders) - set(classes.values()))
    files: list[str] = []
    names: list[str] = []
    seen: set[Path] = set()
    for name in sorted(classes, key=number_classes(classes).__getitem__):
        own = [f"{classes[name].name}/{file}" for file in classes[name].images(skipped, seen)]
        files += own
        names += [name] * len(own)
    if not files:
        raise _nothing_readable(folder, skipped)
    return files, from_names(names, also=classes), +skipped


def read_class_folders(folder: Folder, pixel_range: Range | None) -> ClassFolderSet:
    files, labels, skipped = list_classes(folder)
    found = ClassFolderSet(folder.path, files, labels, pixel_range)
    found.findings = Findings("class folders", skipped)
    return found


def read_unlabelled(folder: Folder, pixel_range: Range | None) -> FileSet:
    """Every image below, with the label 0 in place of one."""
    skipped: Counter[str] = Counter()
    if not (files := list(folder.images(skipped))):
        raise _nothing_readable(folder, skipped)
    found = FileSet(folder.path, files, Labels(torch.zeros(len(files), dtype=torch.long), ["0"]), pixel_range)
    found.findings = Findings("images with no labels", +skipped)
    return found


def _nothing_readable(folder: Folder, skipped: Counter[str]) -> ShiftplugError:
    lost = short_list(f"{count} {reason}" for reason, count in (+skipped).items() if reason not in HARMLESS)
    return ShiftplugError(f"{folder.path} has no images that can be read" + (f"; it has {lost}" if lost else ""))
