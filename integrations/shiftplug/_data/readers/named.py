"""The data sets that have a name."""

import gzip
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from shiftplug._core.errors import ShiftplugError, describe_error
from shiftplug._core.files import PathLike, cache_folder, in_turn, write_atomically
from shiftplug._data.arrays import ArraySet, from_arrays
from shiftplug._data.image_set import Findings
from shiftplug._data.readers.download import download

# With torchvision's name for each, and the mean and std by which the condensation paper normalises it.
NAMED_SETS = {
    "mnist": ("MNIST", (0.1307,), (0.3081,)),
    "fashion-mnist": ("FashionMNIST", (0.2861,), (0.3530,)),
    "svhn": ("SVHN", (0.4377, 0.4438, 0.4728), (0.1980, 0.2010, 0.1970)),
    "cifar10": ("CIFAR10", (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)),
    "cifar100": ("CIFAR100", (0.5071, 0.4866, 0.4409), (0.2673, 0.2564, 0.2762)),
}


def load_named(name: str, split: str, root: PathLike | None) -> ArraySet:
    """Read the "train" or "test" split of a data set from `root`, and download it first if it is not there."""
    from torchvision import datasets  # slow to import

    torchvision_name, mean, std = NAMED_SETS[name]
    kind, folder = getattr(datasets, torchvision_name), cache_folder(root)
    try:
        found = _read_or_fetch(kind, split, folder)
    except Exception as error:
        if hasattr(kind, "mirrors"):
            by_hand = f"its four unpacked *-ubyte files in {folder / torchvision_name / 'raw'}"
        else:
            by_hand = f"{kind.split_list[split][0] if name == 'svhn' else kind.url} in {folder}"
        raise ShiftplugError(
            f"cannot read or download {name}; put {by_hand}, or give another root ({describe_error(error)})"
        ) from error
    classes = None if name in ("mnist", "svhn") else found.classes  # torchvision's "7 - seven" matches no folder
    loaded = from_arrays(found.data, found.labels if name == "svhn" else found.targets, classes, source=name)
    loaded.origin["kind"], loaded.moments, loaded.findings = "official", (mean, std), Findings("a named data set")
    return loaded


def _read_or_fetch(kind: Any, split: str, folder: Path) -> Any:
    """torchvision finds its files missing or cut short, too, while another process is unpacking them."""
    read = partial(kind, folder, split if hasattr(kind, "split_list") else split == "train")
    with suppress(Exception):  # before any lock, since the folder may be read-only
        return read()
    with in_turn(folder / kind.__name__):
        with suppress(Exception):
            return read()
        _fetch(kind, split, folder)
        return read()


def _fetch(kind: Any, split: str, folder: Path) -> None:
    """Leave the files where torchvision's own download does."""
    from torchvision.datasets.utils import extract_archive  # slow to import

    if hasattr(kind, "split_list"):
        url, name, md5 = kind.split_list[split]
        download(url, folder / name, md5)
    elif hasattr(kind, "mirrors"):
        raw = folder / kind.__name__ / "raw"
        for name, md5 in kind.resources:
            _from_any_mirror([f"{mirror}{name}" for mirror in kind.mirrors], raw / name, md5)
            write_atomically(raw / Path(name).stem, gzip.decompress((raw / name).read_bytes()))
    else:
        download(kind.url, folder / kind.filename, kind.tgz_md5)
        extract_archive(folder / kind.filename, folder)


def _from_any_mirror(urls: list[str], path: Path, md5: str) -> None:
    for url in urls[:-1]:
        with suppress(ShiftplugError):
            return download(url, path, md5)
    return download(urls[-1], path, md5)
