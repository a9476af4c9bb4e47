"""Cityscapes (Cordts et al., CVPR 2016), and ACDC (Sakaridis et al., ICCV 2021), which has its classes and its form."""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from shiftplug._core.errors import ShiftplugError
from shiftplug._data.annotations.masks import MaskOptions, Values
from shiftplug._data.image_set import ImageSet
from shiftplug._data.layouts.annotated.mask_folders import without_annotations
from shiftplug._data.layouts.annotated.pairs import Found, Pairs, stem
from shiftplug._data.layouts.listing import Folder
from shiftplug._data.parts import Part, ReadOptions
from shiftplug._data.readers.annotated import MaskFiles
from shiftplug._data.spellings import split_in

_FOLDERS = {"Cityscapes": ("leftImg8bit", "gtFine"), "ACDC": ("rgb_anon", "gt")}  # of the images, and of the masks
_SUFFIX = re.compile(r"_(leftImg8bit|rgb_anon|(gtFine|gt)_label(Train)?Ids)$")
_VOID = 255


def find_cityscapes(folder: Folder, options: ReadOptions) -> Found:
    for benchmark, names in _FOLDERS.items():
        images, masks = (_unpacked(folder, name) for name in names)
        if images is not None and masks is not None:
            return Found(_parts(images, masks, benchmark, options), used=folder.entries.folders, official=True)
    return Found()


def _unpacked(folder: Folder, name: str) -> Folder | None:
    """It lies in `folder`, or in one that is named after its archive, such as gtFine_trainvaltest."""
    archives = [sub for sub in folder.entries.folders if sub.name.startswith(f"{name}_")]
    return next((sub for place in (folder, *archives) for sub in place.entries.folders if sub.name == name), None)


def _parts(images: Folder, masks: Folder | None, benchmark: str, options: ReadOptions) -> list[Part]:
    """A set for each split, of each of ACDC's conditions. Its `_ref` folders are the same places in fine weather."""
    subs = [sub for sub in images.entries.folders if sub.has_images and not sub.name.endswith("_ref")]
    split = split_in(images.name)
    if split or not any(split_in(each.name) for sub in subs for each in (sub, *sub.entries.folders)):
        # Cityscapes' test split has masks, but they mark only what is ignored.
        if masks is None or not masks.has_images or (benchmark, split) == ("Cityscapes", "test"):
            return [without_annotations(images, "public masks" if split == "test" else "masks", options)]
        return [Part(read=functools.partial(_read, images, masks, benchmark, options), task="segmentation")]
    own = {sub.name: sub for sub in masks.entries.folders} if masks else {}
    return [
        part.inside(sub.name, split_in(sub.name))
        for sub in subs
        for part in _parts(sub, own.get(sub.name), benchmark, options)
    ]


def _read(images: Folder, masks: Folder, benchmark: str, options: ReadOptions) -> ImageSet:
    listed, skipped = list(masks.images()), Counter[str]()
    by_kind = {kind: [file for file in listed if stem(file).endswith(f"_{kind}")] for kind in _KINDS}
    kind = max(by_kind, key=lambda kind: len(by_kind[kind]))
    if not by_kind[kind]:
        raise ShiftplugError(f"{masks.path} has no masks that end in _labelIds.png or _labelTrainIds.png")
    pairs = Pairs(images.path, list(images.images(skipped)), masks.path, by_kind[kind], skipped, _frame)
    return pairs.read(_classes()[0], options, f"{benchmark}, from its {kind}", _KINDS[kind])


def _frame(file: str) -> str:
    return _SUFFIX.sub("", stem(file).rpartition("/")[2])


@functools.cache
def _classes() -> tuple[list[str], Values]:
    """The names of the 19 classes that are scored, and the train id of each label id."""
    from torchvision.datasets import Cityscapes  # slow to import

    labels = [label for label in Cityscapes.classes if label.id >= 0]
    names = [label.name for label in labels if label.train_id != _VOID]
    return names, np.array([label.train_id for label in labels], dtype=np.uint8)


class _TrainIds(MaskFiles):
    def __init__(
        self, images: Sequence[Path], masks: Sequence[Path], names: Sequence[str], options: MaskOptions
    ) -> None:
        super().__init__(images, masks, names, options)
        if _VOID not in (self.mapping or ()):
            self.ignored.add(_VOID)


class _LabelIds(_TrainIds):
    """A user's mask map, too, is of the train ids, so that it does not depend on which files there are."""

    def values(self, row: int) -> Values:
        ids, table = super().values(row), _classes()[1]
        if ids.min() < 0 or ids.max() >= len(table):
            raise ShiftplugError(
                f"the mask {self.name(row)} has values that are not label ids, from 0 to {len(table) - 1}; "
                "if they are train ids, its name must end in _labelTrainIds.png"
            )
        return table.take(ids)


_KINDS = {"labelIds": _LabelIds, "labelTrainIds": _TrainIds}
