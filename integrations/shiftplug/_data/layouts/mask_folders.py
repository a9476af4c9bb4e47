"""Finds masks: in a folder beside the images' own, among the images, or as in Cityscapes.

ACDC (Sakaridis et al., ICCV 2021) has the classes and the layout of Cityscapes (Cordts et al., CVPR 2016).
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from shiftplug._core.errors import ShiftplugError
from shiftplug._data.image_set import ImageSet
from shiftplug._data.layouts.class_folders import unlabelled_part
from shiftplug._data.layouts.listing import Folder
from shiftplug._data.layouts.mask_pairs import MaskFiles, Pairs, has_mask_suffix, mask_rank, stem, without_image_words
from shiftplug._data.parts import Part, ReadOptions
from shiftplug._data.preprocessing import Values
from shiftplug._data.spellings import split_in, splits_among
from shiftplug._data.tables.rows import reading

_BENCHMARKS = {"Cityscapes": ("leftImg8bit", "gtFine"), "ACDC": ("rgb_anon", "gt")}  # the folders of images and masks
_BENCHMARK_SUFFIX = re.compile(r"_(leftImg8bit|rgb_anon|(gtFine|gt)_label(Train)?Ids)$")


@dataclass
class Found:
    """What a search for masks or boxes finds in a folder."""

    parts: list[Part] = field(default_factory=list)
    used: list[Folder] = field(default_factory=list)  # the subfolders that the parts account for
    mask_folders: list[Path] = field(default_factory=list)  # that hold only masks
    coco_files: list[Path] = field(default_factory=list)
    official: bool = False  # a benchmark's own layout, which has no other reading


def find_masks(folder: Folder, options: ReadOptions) -> Found:
    found = Found()
    subs = folder.with_images
    worded = [sub for sub in subs if split_in(sub.name) or without_image_words(sub.name) != sub.name]
    for images in worded:
        ranked = [(rank, sub) for sub in subs if (rank := mask_rank(images.name, sub.name)) is not None]
        if ranked:
            masks = min(ranked, key=lambda each: each[0])[1]
            parts = list(_listed(folder, images, masks, options)) or _mirrored(images, masks, folder, options)
            name = without_image_words(images.name)
            found.parts += [part.inside(name, split_in(name)) if name else part for part in parts]
            instances = [sub for sub in subs if sub.name == "SegmentationObject"]  # in PASCAL VOC's layout
            found.used += [images, *instances, *(sub for _, sub in ranked)]
            found.mask_folders += [sub.real for _, sub in ranked]
    if not found.parts and (masks_here := list(filter(has_mask_suffix, folder.entries.images))):
        files = [file for file in folder.entries.images if not has_mask_suffix(file)]
        pairs = Pairs(folder.path, files, folder.path, masks_here, folder.own_skipped())
        if 2 * sum(map(bool, pairs.candidates.values())) > len(files):
            found.parts = [_segmented(partial(pairs.read_beside, folder, options))]
    return found


def _segmented(read: Callable[[], ImageSet]) -> Part:
    return Part(read=read, task="segmentation")


def _mirrored(images: Folder, masks: Folder, beside: Folder, options: ReadOptions) -> list[Part]:
    """One set; or, if the images lie in subfolders, one for each. Within a split, further subfolders are one set."""
    subs = images.with_images
    if images.entries.images or not subs or split_in(images.name):
        return [_segmented(lambda: _pairs(images, masks).read_beside(beside, options))]
    splits = splits_among(sub.name for sub in subs)
    own = {sub.name.casefold(): sub for sub in masks.with_images}
    parts = []
    for sub in subs:
        if (sub_masks := own.get(sub.name.casefold())) is not None:
            inner = _mirrored(sub, sub_masks, beside, options)
        else:
            inner = [unlabelled_part(sub, f"no masks in {masks.path / sub.name}", options)]
        parts += [part.inside(sub.name, splits.get(sub.name)) for part in inner]
    return parts


def _pairs(images: Folder, masks: Folder) -> Pairs:
    while not masks.entries.images and len(masks.subfolders) == 1 and not images.subfolders:
        masks = masks.subfolders[0]  # as in annotations/trimaps
    skipped: Counter[str] = Counter()
    return Pairs(images.path, list(images.images(skipped)), masks.path, list(masks.images(skipped)), skipped)


def _listed(folder: Folder, images: Folder, masks: Folder, options: ReadOptions) -> Iterator[Part]:
    """PASCAL VOC's splits, which are lists of names. Most of its images have no mask."""

    def read(path: Path) -> ImageSet:
        pairs, names = _pairs(images, masks), _names_in(path)
        if missing := names - set(map(stem, pairs.files)):
            raise ShiftplugError(f"{path} lists {min(missing)!r}, which is not in {images.path}")
        files, own = ([file for file in each if stem(file) in names] for each in (pairs.files, pairs.masks))
        found = replace(pairs, files=files, masks=own).read_beside(folder, options)
        found.origin["source"] = str(path)
        return found

    for path in sorted(folder.path.glob("ImageSets/Segmentation/[!.]*.txt")):
        if path.stem != "test" or _names_in(path) & set(map(stem, masks.entries.images)):
            yield _segmented(partial(read, path)).inside(path.stem, split_in(path.stem))


def _names_in(path: Path) -> set[str]:
    with reading(str(path)):
        return set(map(str.strip, path.read_text(encoding="utf-8-sig").splitlines())) - {""}


def find_cityscapes(folder: Folder, options: ReadOptions) -> Found:
    for benchmark, names in _BENCHMARKS.items():
        images, masks = (_unpacked(folder, name) for name in names)
        if images is not None and masks is not None:
            return Found(_splits(images, masks, benchmark, options), used=folder.entries.folders, official=True)
    return Found()


def _unpacked(folder: Folder, name: str) -> Folder | None:
    """It lies in `folder`, or in one that is named after its archive, such as gtFine_trainvaltest."""
    archives = [sub for sub in folder.entries.folders if sub.name.startswith(f"{name}_")]
    return next((sub for place in (folder, *archives) for sub in place.entries.folders if sub.name == name), None)


def _splits(images: Folder, masks: Folder | None, benchmark: str, options: ReadOptions) -> list[Part]:
    """A set for each split, of each of ACDC's conditions. Its `_ref` folders are the same places in fine weather."""
    subs = [sub for sub in images.with_images if not sub.name.endswith("_ref")]
    split = split_in(images.name)
    if split or not any(split_in(each.name) for sub in subs for each in (sub, *sub.entries.folders)):
        # Cityscapes' test split has masks, but they mark only what is ignored.
        if masks is None or not masks.has_images or (benchmark, split) == ("Cityscapes", "test"):
            return [unlabelled_part(images, "no public masks" if split == "test" else "no masks", options)]
        return [_segmented(partial(_read_split, images, masks, benchmark, options))]
    own = {sub.name: sub for sub in masks.entries.folders} if masks else {}
    return [
        part.inside(sub.name, split_in(sub.name))
        for sub in subs
        for part in _splits(sub, own.get(sub.name), benchmark, options)
    ]


def _read_split(images: Folder, masks: Folder, benchmark: str, options: ReadOptions) -> ImageSet:
    def frame(file: str) -> str:
        return _BENCHMARK_SUFFIX.sub("", stem(file).rpartition("/")[2])

    listed, skipped = list(masks.images()), Counter[str]()
    kinds = {
        kind: [file for file in listed if stem(file).endswith(f"_{kind}")] for kind in ("labelIds", "labelTrainIds")
    }
    kind = max(kinds, key=lambda kind: len(kinds[kind]))
    if not kinds[kind]:
        raise ShiftplugError(f"{masks.path} has no masks that end in _labelIds.png or _labelTrainIds.png")
    pairs = Pairs(images.path, list(images.images(skipped)), masks.path, kinds[kind], skipped, frame)
    return pairs.read(_cityscapes_classes()[0], options, f"{benchmark}, from its {kind}", _CityscapesMasks)


@cache
def _cityscapes_classes() -> tuple[list[str], Values]:
    """The names of the 19 classes that are scored, and the train id of each label id."""
    from torchvision.datasets import Cityscapes  # slow to import

    labels = [label for label in Cityscapes.classes if label.id >= 0]
    names = [label.name for label in labels if label.train_id != _CityscapesMasks.void]
    return names, np.array([label.train_id for label in labels], dtype=np.uint8)


class _CityscapesMasks(MaskFiles):
    """The values are always train ids, so that a user's mask map does not depend on which files there are."""

    void = 255

    def values(self, row: int) -> Values:
        ids, table = super().values(row), _cityscapes_classes()[1]
        if self.masks[row].stem.endswith("_labelTrainIds"):
            return ids
        if ids.min() < 0 or ids.max() >= len(table):
            raise ShiftplugError(
                f"the mask {self.name(row)} has values that are not label ids, from 0 to {len(table) - 1}; "
                "if they are train ids, its name must end in _labelTrainIds.png"
            )
        return table.take(ids)
