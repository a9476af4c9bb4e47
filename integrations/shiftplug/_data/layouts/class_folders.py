"""A folder of class folders, or of images with no labels, as one set."""

from collections import Counter
from pathlib import Path

from shiftplug._core.errors import ShiftplugError
from shiftplug._data.image_set import Findings, ImageSet
from shiftplug._data.labels import Labels, class_name, from_names, no_labels, number_classes
from shiftplug._data.layouts.listing import HARMLESS, LINKED, Folder, list_skipped
from shiftplug._data.parts import Part, ReadOptions
from shiftplug._data.readers.pictures import ClassFolderSet, FileSet
from shiftplug._data.spellings import is_wrapper, lies_beside_images

_METADATA = ("meta", "metadata", "splits", "lists")


def _classes_in(folder: Folder) -> dict[str, Folder]:
    """Its class folders by name. An empty one keeps its label; one that only holds other files is no class."""
    found: dict[Path, Folder] = {}
    for sub in sorted(folder.entries.folders, key=lambda sub: sub.is_link):  # a link yields to its target
        is_no_class = lies_beside_images(sub.name) or is_wrapper(sub.name) or sub.name.lower() in _METADATA
        if sub.has_images or not (sub.entries.others and is_no_class):
            found.setdefault(sub.real, sub)
    named = {class_name(sub.name): sub for sub in found.values()}
    if len(named) < len(found):
        raise ShiftplugError(f"{folder.path} has two class folders whose names differ only in how an accent is stored")
    return named


def list_classes(folder: Folder) -> tuple[list[str], Labels, Counter[str]]:
    """The paths of the images, class by class; their labels; and what was skipped."""
    classes = _classes_in(folder)
    skipped = folder.own_skipped() + Counter({"images outside the class folders": len(folder.entries.images)})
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


def class_part(folder: Folder, options: ReadOptions) -> Part:
    def read() -> ImageSet:
        files, labels, skipped = list_classes(folder)
        return ClassFolderSet(folder.path, files, labels, options.black_and_white, Findings("class folders", skipped))

    return Part(read=read, class_names=list(_classes_in(folder)))


def unlabelled_part(folder: Folder, lacks: str, options: ReadOptions) -> Part:
    """Every image below."""

    def read() -> ImageSet:
        skipped: Counter[str] = Counter()
        if not (files := list(folder.images(skipped))):
            raise _nothing_readable(folder, skipped)
        findings = Findings("images with no labels", +skipped)
        return FileSet(folder.path, files, no_labels(len(files)), options.black_and_white, findings)

    return Part(read=read, unlabelled=f"{folder.path} has {lacks}")


def _nothing_readable(folder: Folder, skipped: Counter[str]) -> ShiftplugError:
    lost = list_skipped(skipped, but=HARMLESS)
    return ShiftplugError(f"{folder.path} has no images that can be read" + (f"; it has {lost}" if lost else ""))
