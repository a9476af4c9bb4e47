"""Paths as a title or a caption shows them."""

import re
from pathlib import PureWindowsPath

from shiftplug._data.spellings import split_in

_SOURCE_PREFIX = re.compile(r"[a-z]{2,}:(?=[/~])")  # as in hf:/models/vit


def short_path(text: str) -> str:
    """An absolute path's last name, after its folder's if it only names a split: cifar10/test.npz. Other text stays."""
    prefix = found[0] if (found := _SOURCE_PREFIX.match(text)) else ""
    path = PureWindowsPath(text.removeprefix(prefix))  # it reads both kinds of separator
    if not (path.root or text.removeprefix(prefix).startswith("~/")):
        return text
    names = [name for name in path.parts[1:] if name] or [path.drive.rpartition("\\")[2]]
    return prefix + "/".join(names[-2:] if split_in(names[-1].partition(".")[0]) else names[-1:])
