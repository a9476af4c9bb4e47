"""Which files of a folder are COCO JSON, and where their images may lie."""

import json
import re
from collections import defaultdict
from functools import partial
from pathlib import Path

from shiftplug._data.layouts.annotated.pairs import Found
from shiftplug._data.layouts.listing import Folder
from shiftplug._data.parts import Part, ReadOptions
from shiftplug._data.readers.annotated import looks_like_coco, read_coco
from shiftplug._data.spellings import ending, is_wrapper, lies_beside_images, split_in, words

_COCO_WORDS = {"instances", "coco"}
_GENERIC_WORDS = {*_COCO_WORDS, "annotations", "annotation", "labels", "default", "detection", "result"}
_OTHER_TASKS = {"captions", "keypoints", "panoptic", "stuff", "info"}
_LISTS = re.compile(rb"""["'](images|annotations|categories)["']\s*:\s*\[""")
_MOST_FILES = 30  # with more, there is one for each image


def is_coco(path: Path) -> bool:
    """A file that is named like COCO JSON counts even if it is malformed, so that its error is reported."""
    is_named = ending(path.name) == "json" and bool(_COCO_WORDS & set(words(path.stem)))
    return is_named or looks_like_coco(path) or _is_broken(path)


def _is_broken(path: Path) -> bool:
    """Whether it is meant to be COCO JSON, by its name or its start, but is neither JSON nor JSON Lines."""
    if ending(path.name) != "json" or not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(1 << 16)
    if not (_LISTS.search(start) or _GENERIC_WORDS & set(words(path.stem)) or split_in(path.stem)):
        return False
    try:
        json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        return getattr(error, "msg", "") != "Extra data"
    return False


def find_coco(folder: Folder, options: ReadOptions) -> Found:
    paths = []
    for place in (folder, *filter(_holds_annotations, folder.entries.folders)):
        own = [place.path / name for name in place.entries.others if ending(name) == "json"]
        paths += [path for path in own if len(own) <= _MOST_FILES or _GENERIC_WORDS & set(words(path.stem))]
    paths = [path for path in paths if not _OTHER_TASKS & set(words(path.stem)) and is_coco(path)]
    if not (paths := [path for path in paths if looks_like_coco(path) or _is_broken(path)] or paths):
        return Found()
    # COCO's annotations come in one archive, and its images in one for each split, of which users take what they need.
    splits = {split_in(place.name) for place in _subfolders(folder) if place.has_images} - {None}
    paths = [path for path in paths if split_in(_set_name(path)) in (None, *splits)] or paths
    by_name = defaultdict(list)
    for path in paths:
        by_name[_set_name(path) if len(paths) > 1 else ""].append(path)
    parts = [
        coco_part(path, folder, options, name if len(alike) == 1 and (name or len(paths) == 1) else path.stem)
        for name, alike in by_name.items()
        for path in alike
    ]
    return Found(parts, used=list(folder.entries.folders), coco_files=paths)


def coco_part(path: Path, folder: Folder, options: ReadOptions, name: str = "") -> Part:
    """`folder` holds the file, or its folder of annotations."""
    read = partial(read_coco, path, _image_folders(path, folder), options.black_and_white)
    return Part(read=read, name=name, split=split_in(name), task="detection")


def folder_of(path: Path) -> Folder:
    folder = Folder(path.parent)
    return Folder(path.parent / "..") if _holds_annotations(folder) or not folder.has_images else folder


def _holds_annotations(folder: Folder) -> bool:
    name = folder.real.name
    return lies_beside_images(name) or name.lower() in ("annotation", "ann", "anns", "json")


def _set_name(path: Path) -> str:
    """`instances_val2017` is val2017."""
    return "_".join(
        part for part in path.stem.replace(".", "_").split("_") if part and part.lower() not in _GENERIC_WORDS
    )


def _subfolders(folder: Folder) -> list[Folder]:
    """Also images/val and val/images."""
    subs = list(folder.entries.folders)
    subs += [below for sub in subs if is_wrapper(sub.name) for below in sub.entries.folders]
    return subs + [below for sub in subs for below in sub.entries.folders if is_wrapper(below.name)]


def _image_folders(path: Path, folder: Folder) -> list[Path]:
    """The likeliest first, since two splits may use the same file names."""
    name = _set_name(path).casefold()

    def rank(sub: Folder) -> tuple[bool, bool, bool]:
        own = [part.casefold() for part in sub.path.relative_to(folder.path).parts]
        same_split = split_in(name) is not None and split_in(name) in map(split_in, own)
        return name not in own, not same_split, not is_wrapper(sub.name)

    ordered = sorted(
        [folder, *_subfolders(folder)], key=lambda sub: (True, True, False) if sub is folder else rank(sub)
    )
    return list(dict.fromkeys([*(sub.path for sub in ordered), path.parent]))
