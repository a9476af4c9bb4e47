"""CIFAR-10-C, CIFAR-100-C and ImageNet-C (Hendrycks and Dietterich, ICLR 2019), in their official layouts."""

import copy
import functools
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shiftplug._adaptation.corruptions.formulas import CORRUPTIONS, SEVERITIES, CorruptedSet
from shiftplug._core.errors import ShiftplugError, one_line
from shiftplug._core.files import PathLike, cache_folder
from shiftplug._core.provenance import DataOrigin
from shiftplug._data.arrays import as_labels, class_names
from shiftplug._data.image_set import Findings, ImageSet
from shiftplug._data.layouts.folders import list_classes
from shiftplug._data.layouts.listing import Folder
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._data.readers.download import RemoteArchive, fetch_archive
from shiftplug._data.readers.pictures import ClassFolderSet

BENCHMARK_FOLDERS = {"cifar10-c": "CIFAR-10-C", "cifar100-c": "CIFAR-100-C", "imagenet-c": "ImageNet-C"}

# The benchmarks hold these four out, to tune on. They are used only when named.
EXTRA_CORRUPTIONS = ("speckle_noise", "gaussian_blur", "spatter", "saturate")
ALL_CORRUPTIONS = (*CORRUPTIONS, *EXTRA_CORRUPTIONS)

_IMAGENET_C = "https://zenodo.org/records/2235448/files"
_CIFAR10_C = "https://zenodo.org/records/2535967/files/CIFAR-10-C.tar"
_CIFAR100_C = "https://zenodo.org/records/3555552/files/CIFAR-100-C.tar"
ARCHIVES = {
    "cifar10-c": [(RemoteArchive(_CIFAR10_C, "56bf5dcef84df0e2308c6dcbcbbd8499", 2.9), ALL_CORRUPTIONS)],
    "cifar100-c": [(RemoteArchive(_CIFAR100_C, "11f0ed0f1191edbf9fa23466ae6021d3", 2.9), ALL_CORRUPTIONS)],
    "imagenet-c": [
        (RemoteArchive(f"{_IMAGENET_C}/noise.tar", "e80562d7f6c3f8834afb1ecf27252745", 22.6), CORRUPTIONS[:3]),
        (RemoteArchive(f"{_IMAGENET_C}/blur.tar", "2d8e81fdd8e07fef67b9334fa635e45c", 7.1), CORRUPTIONS[3:7]),
        (RemoteArchive(f"{_IMAGENET_C}/weather.tar", "33ffea4db4d93fe4a428c40a6ce0c25d", 12.8), CORRUPTIONS[7:11]),
        (RemoteArchive(f"{_IMAGENET_C}/digital.tar", "89157860d7b10d5797849337ca2e5c03", 7.8), CORRUPTIONS[11:]),
        (RemoteArchive(f"{_IMAGENET_C}/extra.tar", "d492dfba5fc162d8ec2c3cd8ee672984", 15.8), EXTRA_CORRUPTIONS),
    ],
}
_CIFAR_SHAPE = (10_000 * SEVERITIES, 32, 32, 3)


def corruptions_in(folder: Path) -> list[str]:
    """The corruptions that a folder holds in either official layout, in the usual order."""
    if (folder / "labels.npy").is_file():
        return [name for name in ALL_CORRUPTIONS if (folder / f"{name}.npy").is_file()]
    levels = [str(severity + 1) for severity in range(SEVERITIES)]
    return [name for name in ALL_CORRUPTIONS if any(_holds_classes(folder / name / level) for level in levels)]


def _holds_classes(folder: Path) -> bool:
    """A class folder that is called "5" holds images, and a severity's holds folders."""
    return folder.is_dir() and any(path.is_dir() and path.name[0] == "n" for path in folder.iterdir())


def load_official(name: str, root: PathLike | None, corruptions: Sequence[str], severity: int) -> dict[str, ImageSet]:
    """Read from `root`, and first download the archives of any corruption that is not there."""
    folder = cache_folder(root) / BENCHMARK_FOLDERS[name]
    for archive, held in ARCHIVES[name]:
        if missing := [each for each in corruptions if each in held and each not in corruptions_in(folder)]:
            fetch_archive(archive, folder, lacking=missing[0])
    return read_benchmark(folder, corruptions, severity, name)


def read_benchmark(
    folder: Path, corruptions: Sequence[str], severity: int, name: str | None = None
) -> dict[str, ImageSet]:
    """A set is called official only if it was asked for by `name`, and has the official number of images."""
    domains: dict[str, ImageSet]
    if (folder / "labels.npy").is_file():
        domains = {each: _CifarC(folder, each).at_severity(severity) for each in corruptions}
        whole = all(_memory_map(folder / f"{each}.npy").shape == _CIFAR_SHAPE for each in corruptions)
    else:
        first = _ImageNetC(folder / corruptions[0] / str(severity))
        domains = {each: first.with_corruption(each, severity) for each in corruptions}
        whole = first.listed
    if name and not whole:
        warnings.warn(f"{folder} is not the size of the official {name}, so it is reported as your own", stacklevel=1)
    for corruption, domain in domains.items():
        domain.origin |= DataOrigin(source=name, kind="official") if name and whole else DataOrigin(source=str(folder))
        domain.origin["corruption"] = corruption
        domain.findings = Findings(f"a corruption benchmark, at severity {severity}")
    return domains


def _memory_map(path: Path) -> NDArray[Any]:
    """The array, unread. Drop it after each use: the pages of a lasting map would count as memory."""
    try:
        return np.lib.format.open_memmap(path, mode="r")
    except Exception as error:  # NumPy has several, by where the file is damaged
        raise ShiftplugError(f"cannot read {path} as a whole .npy array: {one_line(error)}") from error


class _CifarC(CorruptedSet):
    """`<corruption>.npy` holds the five severities one after another, and `labels.npy` the labels of all.

    The images stay in the file, so that a stream's memory does not grow with its domains.
    """

    def __init__(self, folder: Path, corruption: str) -> None:
        path = folder / f"{corruption}.npy"
        images, labels = _memory_map(path), as_labels(_memory_map(folder / "labels.npy"), str(folder / "labels.npy"))
        is_nhwc_bytes = images.dtype == "uint8" and images.shape[3:] == (3,)
        if not is_nhwc_bytes or len(images) != len(labels) or len(labels) % SEVERITIES:
            raise ShiftplugError(
                f"{path} must hold five severities of NHWC bytes, one image for each of the {len(labels)} labels; "
                f"it holds {images.dtype} {images.shape}"
            )
        super().__init__(labels, class_names(None, labels, str(path)), str(path))
        self.path, self._labels = path, labels.int().view(SEVERITIES, -1)

    def read(self, rows: Tensor) -> Tensor:
        images = _memory_map(self.path)[(self.severity - 1) * len(self) + rows.numpy() % len(self)]
        return self.resized(torch.from_numpy(images).permute(0, 3, 1, 2).contiguous())

    def at_severity(self, severity: int) -> Self:
        changed = copy.copy(self)
        changed.labels, changed.severity = self._labels[severity - 1].long(), severity
        changed.origin = self.origin | {"severity": severity}
        return changed

    def relabelled(self, table: Tensor, classes: list[str]) -> Self:
        changed = super().relabelled(table, classes)
        changed._labels = table[self._labels.long()].int()
        return changed


class _ImageNetC(ClassFolderSet, CorruptedSet):
    """`<corruption>/<severity>/<wnid>/`. Every corruption has the same files, so they are listed once."""

    def __init__(self, folder: Path) -> None:
        if not folder.is_dir():
            raise ShiftplugError(f"{folder} is missing; unpack that severity, or choose another")
        files, labels, _ = list_classes(Folder(folder))
        rows = {Path(file).stem: row for row, file in enumerate(files)}
        usual = [rows[name] for name in _usual_images() if name in rows]
        self.listed = len(usual) == len(_usual_images())
        if self.listed:
            files, labels = [files[row] for row in usual], labels._replace(values=labels.values[usual])
        super().__init__(folder, files, labels)
        self.origin["subset"] = "robustbench-5000" if self.listed else "all"

    def with_preprocessing(self, preprocessing: Preprocessing) -> Self:
        """The images were cropped before they were corrupted, so RobustBench too only resizes them."""
        return super().with_preprocessing(preprocessing.uncropped())

    def with_corruption(self, corruption: str, severity: int) -> Self:
        changed = copy.copy(self)
        changed.folder, changed.severity = self.folder.parents[1] / corruption / str(severity), severity
        changed.origin = self.origin | {"severity": severity}
        return changed

    def at_severity(self, severity: int) -> Self:
        return self.with_corruption(self.folder.parent.name, severity)

    def order(self) -> Tensor:
        return torch.arange(len(self)) if self.listed else super().order()


@functools.cache
def _usual_images() -> list[str]:
    """The 5,000 that the field reports on, in its order."""
    numbers = np.loadtxt(Path(__file__).with_name("imagenet_c_images.txt"), dtype=int)
    return [f"ILSVRC2012_val_{number:08d}" for number in numbers.flat]
