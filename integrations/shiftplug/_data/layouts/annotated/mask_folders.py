"""Masks in a folder beside the images' own, or among the images."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from shiftplug._core.errors import ShiftplugError
from shiftplug._data.image_set import ImageSet
from shiftplug._data.layouts.annotated.pairs import (
    Found,
    Pairs,
    class_list,
    class_names,
    find_labelmap,
    has_mask_suffix,
    mask_rank,
    stem,
    without_image_words,
)
from shiftplug._data.layouts.class_folders import read_unlabelled
from shiftplug._data.layouts.listing import Folder
from shiftplug._data.parts import Part, ReadOptions
from shiftplug._data.spellings import split_in, splits_among
from shiftplug._data.tables.rows import reading


def find_masks(folder: Folder, options: ReadOptions) -> Found:
    found = Found()
    subs = [sub for sub in folder.entries.folders if sub.has_images]
    worded = [sub for sub in subs if split_in(sub.name) or without_image_words(sub.name) != sub.name]
    for images in worded:
        ranked = [(rank, sub) for sub in subs if (rank := mask_rank(images.name, sub.name)) is not None]
        if ranked:
            masks = min(ranked, key=lambda each: each[0])[1]
            parts = _listed(folder, images, masks, options) or _mirrored(images, masks, folder, options)
            name = without_image_words(images.name)
            found.parts += [part.inside(name, split_in(name)) if name else part for part in parts]
            instances = [sub for sub in subs if sub.name == "SegmentationObject"]  # in PASCAL VOC's layout
            found.used += [images, *instances, *(sub for _, sub in ranked)]
            found.mask_folders += [sub.real for _, sub in ranked]
    if not found.parts and (masks_here := list(filter(has_mask_suffix, folder.entries.images))):
        files = [file for file in folder.entries.images if not has_mask_suffix(file)]
        pairs = Pairs(folder.path, files, folder.path, masks_here, folder.own_skipped())
        if 2 * sum(map(bool, pairs.candidates().values())) > len(files):
            found.parts = [Part(read=partial(_read, pairs, folder, options), task="segmentation")]
    return found


def without_annotations(folder: Folder, what: str, options: ReadOptions) -> Part:
    read = partial(read_unlabelled, folder, options.black_and_white)
    return Part(read=read, unlabelled=f"{folder.path} has no {what}")


def _mirrored(images: Folder, masks: Folder, beside: Folder, options: ReadOptions) -> list[Part]:
    """One set; or, if the images lie in subfolders, one for each. Within a split, further subfolders are one set."""
    subs = [sub for sub in images.entries.folders if sub.has_images]
    if images.entries.images or not subs or split_in(images.name):
        return [Part(read=partial(_read_folders, images, masks, beside, options), task="segmentation")]
    splits = splits_among(sub.name for sub in subs)
    own = {sub.name.casefold(): sub for sub in masks.entries.folders if sub.has_images}
    parts = []
    for sub in subs:
        if (sub_masks := own.get(sub.name.casefold())) is not None:
            inner = _mirrored(sub, sub_masks, beside, options)
        else:
            inner = [without_annotations(sub, f"masks in {masks.path / sub.name}", options)]
        parts += [part.inside(sub.name, splits.get(sub.name)) for part in inner]
    return parts


def _pairs(images: Folder, masks: Folder) -> Pairs:
    while not masks.entries.images and len(masks.subfolders) == 1 and not images.subfolders:
        masks = masks.subfolders[0]  # as in annotations/trimaps
    skipped: Counter[str] = Counter()
    return Pairs(images.path, list(images.images(skipped)), masks.path, list(masks.images(skipped)), skipped)


def _read_folders(images: Folder, masks: Folder, beside: Folder, options: ReadOptions) -> ImageSet:
    return _read(_pairs(images, masks), beside, options)


def _read(pairs: Pairs, beside: Folder, options: ReadOptions) -> ImageSet:
    if not pairs.files:
        raise ShiftplugError(f"{pairs.folder} has no images that can be read")
    places = [beside.real, *reversed(beside.above)]
    places = [pairs.mask_folder, *places, places[-1].parent]  # a domain may be given alone
    path = class_list(places)
    if options.masks.mask_map is None and (labelmap := find_labelmap(places)) and pairs.needs(labelmap):
        options = replace(options, masks=replace(options.masks, mask_map=labelmap))
    layout = "images and masks" + (f", with the classes of {path.parent.name}/{path.name}" if path else "")
    return pairs.read(class_names(path), options, layout)


def _listed(folder: Folder, images: Folder, masks: Folder, options: ReadOptions) -> list[Part]:
    """PASCAL VOC's splits, which are lists of names. Most of its images have no mask."""
    lists = sorted(folder.path.glob("ImageSets/Segmentation/[!.]*.txt"))
    read = partial(_read_listed, images=images, masks=masks, beside=folder, options=options)
    return [
        Part(read=partial(read, path), name=path.stem, split=split_in(path.stem), task="segmentation")
        for path in lists
        if path.stem != "test" or set(_names_in(path)) & set(map(stem, masks.entries.images))
    ]


def _names_in(path: Path) -> Sequence[str]:
    with reading(str(path)):
        return [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def _read_listed(path: Path, images: Folder, masks: Folder, beside: Folder, options: ReadOptions) -> ImageSet:
    pairs, names = _pairs(images, masks), set(_names_in(path))
    if missing := names - set(map(stem, pairs.files)):
        raise ShiftplugError(f"{path} lists {min(missing)!r}, which is not in {images.path}")
    files, own = ([file for file in each if stem(file) in names] for each in (pairs.files, pairs.masks))
    found = _read(replace(pairs, files=files, masks=own), beside, options)
    found.origin["source"] = str(path)
    return found
