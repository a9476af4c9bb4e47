"""Tells the files that we wrote from a user's, so that none of theirs is replaced unasked. Imports no torch."""

import itertools
import os
import re
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import PathLike

SUBJECT_KEY = "shiftplug"  # in a PNG's text: what the picture shows

_OWN_CONTENT = re.compile(
    rb'"format": ?"shiftplug\.|/Creator \(Matplotlib|<dc:title>Matplotlib|Software\0Matplotlib|'
    rb"\A(method,|provider,data,|Online (error|mIoU|mAP) \(|Test accuracy \(|% Needs \\usepackage)"
)
_SEARCHED = 2**24  # bytes


def picture_text(path: Path) -> dict[object, object] | None:
    """The text that an image file carries; or None if it is no image."""
    from PIL import Image  # slow to import

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as image:
            return {key: value for key, value in image.info.items() if isinstance(value, str)}
    except Image.DecompressionBombError:
        return {}
    except Exception:  # each of Pillow's formats has its own
        return None


def shows(path: Path, subject: str) -> bool:
    """Whether it is a picture that we drew of `subject`."""
    return (picture_text(path) or {}).get(SUBJECT_KEY) == ascii(subject)


def free_path(usual: Path, is_own: Callable[[Path], bool]) -> Path:
    """For a file that the user did not name: `usual`, or if that holds something else, `NAME.2.png` and so on.

    A name with no ending is a folder's.
    """
    others = (usual.with_suffix(f".{number}{usual.suffix}") for number in itertools.count(2))
    found = next(
        path
        for path in itertools.chain([usual], others)
        if not os.path.lexists(path.expanduser())
        or (path.expanduser().is_file() == bool(usual.suffix) and is_own(path.expanduser()))
    )
    if found != usual:
        warnings.warn(f"{usual} holds something else, so it is kept, and {found} is written", stacklevel=1)
    return found


def check_replaceable(path: Path, data_folders: list[Path]) -> None:
    """Refuse an output that the user named, if it is a photograph or a part of their data."""
    target = path.expanduser().resolve()
    if target.is_file() and _is_photograph(target):
        raise ShiftplugError(f"{path} is an image that shiftplug did not draw; choose another name, or delete it")
    for folder in filter(target.is_relative_to, data_folders):
        if target.is_file() and not _looks_own(target):
            raise ShiftplugError(f"{path} is a file of the data in {folder}; choose another name, or delete it")


def check_outside_data(out: PathLike | None, data: Iterable[PathLike | None]) -> None:
    """Refuse a folder of outputs within the data, where the next run would take it for a class or a domain."""
    for folder in (Path(each).expanduser().resolve() for each in data if each):
        if out is not None and folder.is_dir() and Path(out).expanduser().resolve().is_relative_to(folder):
            raise ShiftplugError(f"{out} lies in the data, where it would be read as a class; choose another")


def check_own(path: Path, mark: bytes) -> None:
    """Refuse an output that the user did not name, if it would replace anything but one of ours that has `mark`."""
    if (target := path.expanduser()).is_file() and not (_looks_own(target) and mark in target.read_bytes()):
        raise ShiftplugError(f"{path} is not from an earlier run of this command; move it, or choose another folder")


def check_apart_from_images(picture: Path, data_folders: list[Path]) -> None:
    """Refuse to put a picture in a class's folder, where the next run would read it as data."""
    place = picture.expanduser().resolve().parent
    if any(folder in place.parents for folder in data_folders) and any(map(_is_photograph, place.glob("[!.]*.*"))):
        raise ShiftplugError(f"{picture} would lie among the data's images, and be read as one; choose another folder")


def _is_photograph(path: Path) -> bool:
    text = picture_text(path) if path.is_file() else None
    return text is not None and not str(text.get("Software")).startswith("Matplotlib")


def _looks_own(path: Path) -> bool:
    with path.open("rb") as file:
        content = file.read(_SEARCHED)
    return not content or bool(_OWN_CONTENT.search(content))
