"""The data sets that have a name."""

import contextlib
import sys
from pathlib import Path

from shiftplug._errors import ShiftplugError, brief
from shiftplug._files import PathLike
from shiftplug.data._arrays import ArraySet, from_arrays

NAMES = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST"}  # ours, and torchvision's
DEFAULT_ROOT = "~/.cache/shiftplug"


def load_named(name: str, split: str, root: PathLike | None) -> ArraySet:
    """Read a data set from `root`, and download it first if it is not there."""
    from torchvision import datasets  # slow to import

    if split not in ("train", "test"):
        raise ShiftplugError(f"{name} has no split {split!r}; it has train and test")
    folder = Path(root or DEFAULT_ROOT).expanduser()
    try:
        with contextlib.redirect_stdout(sys.stderr):
            found = getattr(datasets, NAMES[name])(folder, train=split == "train", download=True)
    except Exception as error:
        raise ShiftplugError(
            f"cannot read or download {name}; put its four unpacked *-ubyte files in "
            f"{folder / NAMES[name] / 'raw'}, or give another root ({brief(error)})"
        ) from error
    classes = None if name == "mnist" else found.classes  # torchvision's "7 - seven" matches no folder
    loaded = from_arrays(found.data, found.targets, classes, source=name)
    loaded.origin["kind"] = "official"
    return loaded
