"""Which files of a folder are COCO JSON, and where their images may lie."""

import json
import re
from functools import partial
from pathlib import Path

from shiftplug._data.layouts.listing import Folder
from shiftplug._data.layouts.mask_folders import Found
from shiftplug._data.parts import Part, ReadOptions
from shiftplug._data.readers.coco import read_coco
from shiftplug._data.spellings import ending, is_wrapper, lies_beside_images, split_in, words

_COCO_WORDS = {"instances", "coco"}
_GENERIC_WORDS = {*_COCO_WORDS, "annotations", "annotation", "labels", "default", "detection", "result"}
_OTHER_TASKS = {"captions", "keypoints", "panoptic", "stuff", "info"}
_MOST_FILES = 30  # with more, there is one for each image
_PEEK_BYTES = 1 << 16  # at each end of a file, since the whole may be hundreds of megabytes
_LIST = r"""["'](images|annotations|categories)["']\s*:\s*\["""


def is_coco(path: Path) -> bool:
    """A file that is named like COCO JSON counts even if it is malformed, so that its error is reported."""
    return ending(path.name) == "json" and bool(_COCO_WORDS & set(words(path.stem)) or _has_coco_content(path))


def _has_coco_content(path: Path) -> bool:
    """Or whether it is meant to be COCO JSON, by its name or its start, but is neither JSON nor JSON Lines."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_PEEK_BYTES)
        file.seek(max(path.stat().st_size - _PEEK_BYTES, len(head)))
        text = (head + file.read()).replace(b"\0", b"").decode(errors="ignore").lstrip("\ufeff \t\r\n")
    if text.startswith("{") and re.search(r'"(categories|category_id)"', text) and re.search(_LIST + r"\s*\{", text):
        return True
    if re.search(_LIST.encode(), head) or _GENERIC_WORDS & set(words(path.stem)) or split_in(path.stem):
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
    paths = [path for path in paths if not _OTHER_TASKS & set(words(path.stem))]
    if not (paths := list(filter(_has_coco_content, paths)) or list(filter(is_coco, paths))):
        return Found()
    # COCO's annotations come in one archive, and its images in one for each split, of which users take what they need.
    splits = {split_in(place.name) for place in _subfolders(folder) if place.has_images}
    paths = [path for path in paths if split_in(_set_name(path)) in (None, *splits)] or paths
    names = list(map(_set_name, paths))
    names = [name if name and names.count(name) == 1 else path.stem for name, path in zip(names, paths, strict=True)]
    parts = [_part(path, folder, options, name if paths[1:] else "") for name, path in zip(names, paths, strict=True)]
    return Found(parts, used=list(folder.entries.folders), coco_files=paths)


def coco_part(path: Path, options: ReadOptions) -> Part:
    """Of a file that the user has named."""
    folder = Folder(path.parent)
    is_beside = _holds_annotations(folder) or not folder.has_images
    return _part(path, Folder(path.parent / "..") if is_beside else folder, options, "")


def _part(path: Path, folder: Folder, options: ReadOptions, name: str) -> Part:
    """`folder` holds the file, or its folder of annotations. Two splits may use the same names for their images."""
    wanted = _set_name(path).casefold()

    def unlikeliness(sub: Folder) -> tuple[bool, bool, bool]:
        own = [part.casefold() for part in sub.path.relative_to(folder.path).parts]
        same_split = split_in(wanted) is not None and split_in(wanted) in map(split_in, own)
        return wanted not in own, not same_split, not (sub is folder or is_wrapper(sub.name))

    places = [*(sub.path for sub in sorted([folder, *_subfolders(folder)], key=unlikeliness)), path.parent]
    read = partial(read_coco, path, list(dict.fromkeys(places)), options.black_and_white)
    return Part(read=read, name=name, split=split_in(name), task="detection")


def _holds_annotations(folder: Folder) -> bool:
    name = folder.real.name
    return lies_beside_images(name) or name.lower() in ("annotation", "ann", "anns", "json")


def _set_name(path: Path) -> str:
    """`instances_val2017` is val2017."""
    return "_".join(part for part in re.findall(r"[^._]+", path.stem) if part.lower() not in _GENERIC_WORDS)


def _subfolders(folder: Folder) -> list[Folder]:
    """Also images/val and val/images."""
    subs = list(folder.entries.folders)
    subs += [below for sub in subs if is_wrapper(sub.name) for below in sub.entries.folders]
    return subs + [below for sub in subs for below in sub.entries.folders if is_wrapper(below.name)]
