"""Finds the image file that a table's cell means."""

import os
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path

from shiftplug._data.labels import class_name
from shiftplug._data.spellings import IMAGE_ENDINGS, ending

SEVERAL = ""  # what is found where more than one image fits


def _loose(path: str) -> str:
    """Without case, the ending, or the zeros that a spreadsheet drops before a number or adds after it."""
    folder, slash, name = class_name(path).casefold().rpartition("/")
    name = name.rpartition(".")[0] if ending(name) in IMAGE_ENDINGS else name
    number = name.removesuffix(".0")
    return folder + slash + (number.lstrip("0") or "0" if number.isdecimal() else name)


def _tail(path: str, depth: int) -> str:
    return "/".join(path.rsplit("/", depth)[-depth:])


class ImageIndex:
    """`files` are paths from `root`. A look-up takes constant time, once its kind of key has been listed."""

    def __init__(self, root: Path, files: Iterable[str]) -> None:
        self.root, self.files = root, list(files)
        self._known = set(self.files)
        self._by_tail: dict[tuple[Callable[[str], str], int], dict[str, str]] = {}

    def find(self, cell: str) -> str | None:
        """The file, `SEVERAL`, or None.

        A cell may lack its first folders or its ending, or begin with folders of the machine that it was written on.
        """
        if cell in self._known:
            return cell
        path = cell.replace("\\", "/").removeprefix("./")
        if path in self._known:
            return path
        if "/" in path and ending(path) in IMAGE_ENDINGS and os.path.isfile(self.root / path):  # noqa: PTH113
            return os.path.relpath(self.root / path, self.root).replace(os.sep, "/")
        folders = path.split("/")[:-1]
        for depth in range(len(folders) + 1, 0, -1):
            for spelling in (str, _loose) if depth <= self._depth else ():
                if (found := self._tails(spelling, depth).get(spelling(_tail(path, depth)))) is not None:
                    return found
            if depth > 1 and folders[-depth + 1].casefold() in self._folders and depth <= self._depth:
                return None  # `test/1.png` is missing, and is not `train/1.png`
        return None

    @cached_property
    def _depth(self) -> int:
        return max((file.count("/") + 1 for file in self.files), default=0)

    @cached_property
    def _folders(self) -> set[str]:
        parents = {file.rpartition("/")[0] for file in self.files}
        return {name.casefold() for parent in parents if parent for name in parent.split("/")}

    def _tails(self, spelling: Callable[[str], str], depth: int) -> dict[str, str]:
        if (spelling, depth) not in self._by_tail:
            found = self._by_tail[spelling, depth] = {}
            for file in self.files:
                key = spelling(_tail(file, depth))
                found[key] = SEVERAL if key in found else file
        return self._by_tail[spelling, depth]
