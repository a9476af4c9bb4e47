"""Image sets under a corruption: CIFAR-10-C, CIFAR-100-C and ImageNet-C in their official layouts, or regenerated."""

import copy
import functools
import hashlib
import math
import os
import tempfile
import warnings
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shiftplug._adaptation.baselines.options import choose_preset
from shiftplug._adaptation.corruptions import formulas
from shiftplug._adaptation.corruptions.formulas import CORRUPTIONS, SEVERITIES
from shiftplug._core.errors import ShiftplugError, refusing
from shiftplug._core.files import PathLike, cache_folder
from shiftplug._core.provenance import DataOrigin
from shiftplug._data.arrays import as_labels, class_names
from shiftplug._data.image_set import Findings, ImageSet, stacked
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

RECIPE = 1  # raise it whenever a corruption's output changes: results record it
_CHUNK = 16  # images in memory at once; but frames with masks or boxes, which may differ in size, come one by one
_DRAWN_FROST = 'frost is drawn; for the benchmark\'s photographs, pip install "shiftplug[frost]"'


class CorruptedSet(ImageSet):
    """Images under one corruption, which can also be had at its other severities."""

    severity: int

    def at_severity(self, severity: int) -> Self:
        raise NotImplementedError

    def clean_identity(self, rows: Tensor) -> str:
        """Equal for two sets whose `rows` are corruptions of the same clean images."""
        return self.origin["source"]


def corruptions_in(folder: Path) -> list[str]:
    """The corruptions that a folder holds in either official layout, in the usual order."""
    if (folder / "labels.npy").is_file():
        return [name for name in ALL_CORRUPTIONS if (folder / f"{name}.npy").is_file()]
    # A class folder that is called "5" holds images, and a severity's holds folders.
    return [name for name in ALL_CORRUPTIONS if any(map(Path.is_dir, (folder / name).glob(f"[1-{SEVERITIES}]/n*")))]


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
    with refusing(f"cannot read {path} as a whole .npy array"):  # NumPy has several errors, by where it is damaged
        return np.lib.format.open_memmap(path, mode="r")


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


class _Store:
    """Images in a file that has no name, so that only this process can read them, and they go when it ends."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        # For each row of a set: where its image starts in the file, and its channels, height and width; or zeros.
        self.layouts = defaultdict[Hashable, NDArray[np.int64]](lambda: np.zeros((rows, 4), np.int64))

    def __reduce__(self) -> tuple[type[Self], tuple[int]]:
        return type(self), (self.rows,)  # a set that is pickled, as for a DataLoader's worker, leaves them behind

    @cached_property
    def _file(self) -> IO[bytes]:
        cache_folder().mkdir(parents=True, exist_ok=True)  # the system's temporary folder may be in memory
        file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115 - it is closed with this object
        weakref.finalize(self, file.close)
        return file

    def add(self, key: Hashable, rows: Tensor, images: Iterable[Tensor]) -> None:
        layout = []
        for image in images:
            layout.append((self._file.seek(0, os.SEEK_END), *image.shape))
            self._file.write(image.numpy().tobytes())
        self._file.flush()
        self.layouts[key][rows.numpy()] = layout

    def read(self, key: Hashable, rows: Tensor) -> Iterator[Tensor]:
        content = np.asarray(np.memmap(self._file, np.uint8, "r"))  # a lasting map's pages would count as memory
        for start, *shape in self.layouts[key][rows.numpy()].tolist():
            yield torch.from_numpy(content[start : start + math.prod(shape)].reshape(shape).copy())


class Regenerated(CorruptedSet):
    """A clean set under one corruption, made on demand and kept on disk for as long as the set is in use.

    Each image has its own generator, so it is the same in any batch, order or limit, cached or not.
    """

    def __init__(self, clean: ImageSet, seed: int) -> None:
        super().__init__(clean.labels, clean.classes, clean.origin["source"], clean.numbers)
        self.clean, self.seed, self.corruption = clean, seed, CORRUPTIONS[0]
        self.preprocessing = clean.preprocessing
        self.findings = clean.findings.noting("the corruptions are regenerated")
        self.annotate(clean.annotations)
        self._chunk = _CHUNK if clean.annotations is None else 1
        self._digests: dict[tuple[Preprocessing, bytes], str] = {}  # of clean images; all copies share it
        self._store = _Store(len(clean))  # all copies share it

    def with_corruption(self, corruption: str, severity: int) -> Self:
        changed = copy.copy(self)
        changed.corruption, changed.severity = corruption, severity
        made = DataOrigin(kind="regenerated", corruption=corruption, severity=severity, seed=self.seed, recipe=RECIPE)
        if corruption == "frost" and not formulas.photograph_folder():
            warnings.warn(_DRAWN_FROST, stacklevel=1)
            made["frost"] = "drawn"
        kept: Any = {key: value for key, value in self.clean.origin.items() if key in ("holdout", "mask_map", "ignore")}
        changed.origin = DataOrigin(source=self.origin["source"]) | made | kept
        return changed

    def at_severity(self, severity: int) -> Self:
        return self.with_corruption(self.corruption, severity)

    def with_preprocessing(self, preprocessing: Preprocessing) -> Self:
        """As the benchmarks were made: photographs are resized first, but small images are enlarged afterwards."""
        changed = super().with_preprocessing(preprocessing)
        changed.clean = self.clean.with_preprocessing(preprocessing)
        if preprocessing.size is not None:
            own = self.clean.with_preprocessing(replace(self.clean.preprocessing, channels=preprocessing.channels))
            channels, height, width = own.read(torch.tensor([0])).shape[1:]
            if choose_preset((channels, height, width)) == "cifar" and min(height, width) < min(preprocessing.size):
                changed.clean = own
        return changed

    def stored_images(self, rows: Tensor) -> Iterator[np.ndarray[Any, Any]]:
        return self.clean.stored_images(rows)

    def order(self) -> Tensor:
        return self.clean.order()

    def frame_order(self) -> Tensor:
        return self.clean.frame_order()

    def check(self, rows: Tensor) -> None:
        self.clean_identity(rows)  # it reads each image
        if self.annotations is not None:
            self.annotations.check(rows)

    def clean_identity(self, rows: Tensor) -> str:
        rows = rows.unique()
        key = self.clean.preprocessing, rows.numpy().tobytes()
        if key not in self._digests:
            digest = hashlib.sha256(key[1])
            for chunk in rows.split(self._chunk):
                images = self.clean.read(chunk)
                digest.update(str(images.shape).encode() + images.numpy().tobytes())
            self._digests[key] = digest.hexdigest()
        return self._digests[key]

    @property
    def _key(self) -> Hashable:
        return self.corruption, self.severity, self.clean.preprocessing

    def cached(self, rows: Tensor) -> bool:
        return bool(self._store.layouts[self._key][rows.numpy(), 1].all())

    def cache(self, rows: Tensor) -> None:
        """Regenerate `rows` into the store, so that every method does not do so again."""
        try:
            self._store.add(self._key, rows.unique(), self._made(rows.unique()))
        except OSError as error:
            cause = f"cannot keep regenerated images in {cache_folder()}: {error.strerror}"
            raise ShiftplugError(f"{cause}; SHIFTPLUG_CACHE names another folder") from error

    def read(self, rows: Tensor) -> Tensor:
        images = self._store.read(self._key, rows) if self.cached(rows) else self._made(rows)
        if self.annotations is None:
            return self.resized(torch.stack(list(images)))
        return stacked([self.resized(image[None])[0] for image in images], self.origin["source"])

    def _made(self, rows: Tensor) -> Iterator[Tensor]:
        """CHW bytes."""
        for chunk in rows.split(self._chunk):
            clean = self.clean.batch(chunk).clamp(0, 1)
            preset = choose_preset((clean.shape[1], clean.shape[2], clean.shape[3]))
            for row, image in zip(chunk.tolist(), clean.permute(0, 2, 3, 1).double().numpy(), strict=True):
                seed = [CORRUPTIONS.index(self.corruption), self.severity, row % len(self), self.seed]
                corrupted = formulas.corrupt(image, self.corruption, self.severity, preset, np.random.default_rng(seed))
                yield torch.from_numpy(corrupted).permute(2, 0, 1).contiguous()
