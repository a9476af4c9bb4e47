"""Where the files go that the user did not name, so that none of theirs is replaced. Imports no torch."""

import itertools
import os
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path

from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import PathLike

SUBJECT_KEY = "shiftplug"  # in a PNG's text: what the picture shows


def holds(path: Path, mark: bytes) -> bool:
    """Whether it is a file with `mark` near its start, where each of our formats says what it is."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        return mark in file.read(2**16)


def shows(path: Path, subject: str) -> bool:
    """Whether it is a picture that we drew of `subject`."""
    return holds(path, f"tEXt{SUBJECT_KEY}\0{subject!a}".encode())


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


def check_outside_data(out: PathLike | None, data: Iterable[PathLike | None]) -> None:
    """Refuse a folder of outputs within the data, where the next run would take it for a class or a domain."""
    for folder in (Path(each).expanduser().resolve() for each in data if each):
        if out is not None and folder.is_dir() and Path(out).expanduser().resolve().is_relative_to(folder):
            raise ShiftplugError(f"{out} lies in the data, where it would be read as a class; choose another")
