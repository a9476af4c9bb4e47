"""Searches a folder for masks and boxes, and decides between them and classes."""

from collections.abc import Sequence
from contextlib import suppress

from shiftplug._core.errors import ShiftplugError
from shiftplug._data.labels import class_name, is_label, is_wnid
from shiftplug._data.layouts.class_folders import unlabelled_part
from shiftplug._data.layouts.coco import CocoFile, find_coco
from shiftplug._data.layouts.folders import FolderReader
from shiftplug._data.layouts.listing import Folder
from shiftplug._data.layouts.mask_folders import Found, find_cityscapes, find_masks
from shiftplug._data.layouts.mask_pairs import belongs_to_a_set, class_list_in
from shiftplug._data.parts import Part, ReadOptions
from shiftplug._data.spellings import IMAGE_ENDINGS, ending, is_wrapper, normalised_text, splits_among

_DEPTH = 3  # of the folders above a set: a wrapper, a domain and a split


def find_annotated(folder: Folder, options: ReadOptions) -> Found:
    """The sets that have masks or boxes, and any beside them that have neither; or no parts."""
    if options.layout == "classes" or options.wants_table:
        return Found()
    found = _search(folder, options, _DEPTH)
    return found if any(part.task for part in found.parts) else Found()


def _search(folder: Folder, options: ReadOptions, depth: int) -> Found:
    found = find_cityscapes(folder, options)
    if not found.parts:
        found = find_masks(folder, options)
    if not found.parts and not options.wants_masks:
        found = find_coco(folder, options)
    if not depth or any(not part.name for part in found.parts):
        return found
    subs = [sub for sub in folder.with_images if not (found.parts and sub in found.used)]
    splits, below = splits_among(sub.name for sub in subs), [_search(sub, options, depth - 1) for sub in subs]
    if not (found.parts or any(each.parts for each in below)):
        return Found()
    for sub, inner in zip(subs, below, strict=True):
        parts = inner.parts or [unlabelled_part(sub, "no masks or COCO JSON", options)]
        is_wrapped = len(subs) == 1 and not (found.parts or splits) and (is_wrapper(sub.name) or parts[0].name)
        found.parts += parts if is_wrapped else [part.inside(sub.name, splits.get(sub.name)) for part in parts]
        found.mask_folders += inner.mask_folders
        found.coco_files += inner.coco_files
        found.official |= inner.official
    return found


def are_classes(classified: Sequence[Part], reader: FolderReader, found: Found, folder: Folder) -> bool:
    """Whether a folder with masks or boxes is one of classes all the same, as `reader` has read it.

    Sets for classification often come with masks, in folders that look just like domains.
    """
    if all(part.unlabelled for part in classified):
        return False
    names = {name for part in classified for name in part.class_names}
    if reader.used_a_table:
        return not names or not all(ending(name) in IMAGE_ENDINGS for name in names)  # it may list the masks
    holders = [each.real for each in reader.class_folders]
    if not holders:  # arrays or parquet files
        return True
    if any(each.is_relative_to(masks) for each in holders for masks in found.mask_folders):
        return False  # the masks would be a domain
    if any(masks.parent in holders for masks in found.mask_folders):  # or a class
        return not all(map(belongs_to_a_set, names))
    are_ids = all(map(is_wnid, names)) or all(map(is_label, names))
    if len(names) < 2 and not are_ids:
        return False
    with suppress(ShiftplugError):
        if found.coco_files:
            in_each = names == {class_name(part.name.rpartition("/")[2]) for part in found.parts if part.task}
            return not in_each or _share_a_name(names, list(CocoFile(found.coco_files[0]).names.values()))
        listed = class_list_in([folder.path])[1]
        return len(listed) in (0, len(names)) or _share_a_name(names, listed) or are_ids
    return not found.coco_files


def _share_a_name(folders: set[str], classes: Sequence[str]) -> bool:
    return not set(map(normalised_text, folders)).isdisjoint(map(normalised_text, classes))
