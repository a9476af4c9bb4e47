"""The data sets that have a name."""

import contextlib
import sys

from shiftplug._errors import ShiftplugError, brief
from shiftplug._files import PathLike, cache_folder
from shiftplug.data._arrays import ArraySet, from_arrays

# With torchvision's name for each.
NAMES = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10", "cifar100": "CIFAR100"}


def load_named(name: str, split: str, root: PathLike | None) -> ArraySet:
    """Read a data set from `root`, and download it first if it is not there."""
    from torchvision import datasets  # slow to import

    if split not in ("train", "test"):
        raise ShiftplugError(f"{name} has no split {split!r}; it has train and test")
    folder = cache_folder(root)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            found = getattr(datasets, NAMES[name])(folder, train=split == "train", download=True)
    except Exception as error:
        kind = getattr(datasets, NAMES[name])
        by_hand = (
            f"{kind.url} in {folder}"
            if hasattr(kind, "url")
            else f"its four unpacked *-ubyte files in {folder / NAMES[name] / 'raw'}"
        )
        raise ShiftplugError(
            f"cannot read or download {name}; put {by_hand}, or give another root ({brief(error)})"
        ) from error
    classes = None if name == "mnist" else found.classes  # torchvision's "7 - seven" matches no folder
    loaded = from_arrays(found.data, found.targets, classes, source=name)
    loaded.origin["kind"] = "official"
    return loaded
