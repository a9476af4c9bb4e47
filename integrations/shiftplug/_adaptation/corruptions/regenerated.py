"""A clean set under one corruption, made on demand and kept on disk for as long as the set is in use."""

import copy
import hashlib
import os
import tempfile
import warnings
import weakref
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import IO, Any, Self

import numpy as np
import torch
from torch import Tensor

from shiftplug._adaptation.corruptions.formulas import CORRUPTIONS, CorruptedSet
from shiftplug._adaptation.presets import choose_preset
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import cache_folder
from shiftplug._core.provenance import DataOrigin
from shiftplug._data.image_set import ImageSet, stacked
from shiftplug._data.preprocessing import Preprocessing

RECIPE = 1  # raise it whenever a corruption's output changes: results record it
_CHUNK = 16  # images in memory at once; but frames with masks or boxes, which may differ in size, come one by one


class _Store:
    """Bytes in a file that has no name, so that only this process can read them, and they go when it ends."""

    def __init__(self) -> None:
        self.starts: dict[Hashable, int] = {}

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        return type(self), ()  # a set that is pickled, as for a DataLoader's worker, leaves them behind

    @cached_property
    def _file(self) -> IO[bytes]:
        cache_folder().mkdir(parents=True, exist_ok=True)  # the system's temporary folder may be in memory
        file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115 - it is closed with this object
        weakref.finalize(self, file.close)
        return file

    def add(self, key: Hashable, chunks: Iterable[Tensor]) -> None:
        start = self._file.seek(0, os.SEEK_END)
        self._file.writelines(chunk.numpy().tobytes() for chunk in chunks)
        self._file.flush()
        self.starts[key] = start

    def mapped(self, start: int, shape: Sequence[int]) -> np.ndarray[Any, Any]:
        """Drop it after each use: the pages of a lasting map would count as memory."""
        return np.memmap(self._file, np.uint8, "r", start, tuple(shape))


class Regenerated(CorruptedSet):
    """Each image has its own generator, so it is the same in any batch, order or limit, cached or not."""

    def __init__(self, clean: ImageSet, seed: int) -> None:
        super().__init__(clean.labels, clean.classes, clean.origin["source"], clean.numbers)
        self.clean, self.seed, self.corruption = clean, seed, CORRUPTIONS[0]
        self.preprocessing, self.findings = (
            clean.preprocessing,
            clean.findings.noting("the corruptions are regenerated"),
        )
        self.annotate(clean.annotations)
        self._chunk = _CHUNK if clean.annotations is None else 1
        self._digests: dict[tuple[Preprocessing, bytes], str] = {}  # of clean images; all copies share it
        self._shapes: dict[tuple[Preprocessing, int], torch.Size] = {}  # of each chunk that was digested, by its row
        self._store = _Store()  # all copies share it
        self._cached: tuple[Tensor, list[int]] | None = None  # rows in rising order, and where they start in the store

    def with_corruption(self, corruption: str, severity: int) -> Self:
        changed = copy.copy(self)
        changed.corruption, changed.severity, changed._cached = corruption, severity, None
        made = DataOrigin(kind="regenerated", corruption=corruption, severity=severity, seed=self.seed, recipe=RECIPE)
        if corruption == "frost" and _frost_is_drawn():
            made["frost"] = "drawn"
        if "holdout" in self.clean.origin:
            made["holdout"] = self.clean.origin["holdout"]
        if "mask_map" in self.clean.origin:
            made["mask_map"] = self.clean.origin["mask_map"]
        if "ignore" in self.clean.origin:
            made["ignore"] = self.clean.origin["ignore"]
        changed.origin = DataOrigin(source=self.origin["source"]) | made
        return changed

    def at_severity(self, severity: int) -> Self:
        return self.with_corruption(self.corruption, severity)

    def with_preprocessing(self, preprocessing: Preprocessing) -> Self:
        """As the benchmarks were made: photographs are resized first, but small images are enlarged afterwards."""
        changed = super().with_preprocessing(preprocessing)
        changed._cached, changed.clean = None, self.clean.with_preprocessing(preprocessing)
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

    def clean_identity(self, rows: Tensor) -> str:
        return self._digest(rows.unique())

    def check(self, rows: Tensor) -> None:
        self._digest(rows.unique())
        if self.annotations is not None:
            self.annotations.check(rows)

    def _digest(self, rows: Tensor) -> str:
        key = self.clean.preprocessing, rows.numpy().tobytes()
        if key not in self._digests:
            digest = hashlib.sha256(key[1])
            for chunk in rows.split(self._chunk):
                images = self.clean.read(chunk)
                self._shapes[key[0], int(chunk[0])] = images.shape[1:]
                digest.update(str(images.shape).encode() + images.numpy().tobytes())
            self._digests[key] = digest.hexdigest()
        return self._digests[key]

    def cached(self, rows: Tensor) -> bool:
        """Whether `rows` are in the store. If so, they are read from there from now on."""
        rows, self._cached = rows.unique(), None
        if (start := self._store.starts.get(self._key(rows))) is not None:
            sizes = [] if self.annotations is None else [self._shape(row).numel() for row in rows.tolist()]
            self._cached = rows, list(accumulate(sizes, initial=start))  # only frames differ in size
        return self._cached is not None

    def cache(self, rows: Tensor) -> None:
        """Regenerate `rows` into the store, so that every method does not do so again."""
        try:
            self._store.add(self._key(rows.unique()), self._made(rows.unique()))
        except OSError as error:
            cause = f"cannot keep regenerated images in {cache_folder()}: {error.strerror}"
            raise ShiftplugError(f"{cause}; SHIFTPLUG_CACHE names another folder") from error
        self.cached(rows)

    def _key(self, rows: Tensor) -> Hashable:
        return self.corruption, self.severity, self._digest(rows)

    def _shape(self, row: int) -> torch.Size:
        return self._shapes[self.clean.preprocessing, row]

    def read(self, rows: Tensor) -> Tensor:
        if self.annotations is not None:
            return stacked([self.resized(self._stored(row))[0] for row in rows.split(1)], self.origin["source"])
        return self.resized(self._stored(rows))

    def _stored(self, rows: Tensor) -> Tensor:
        """Of one row, if the images have masks or boxes."""
        if self._cached is None or not torch.isin(rows, self._cached[0]).all():
            return torch.cat(list(self._made(rows)))
        held, starts = self._cached
        places = torch.searchsorted(held, rows)
        if self.annotations is not None:
            return torch.tensor(self._store.mapped(starts[int(places)], (1, *self._shape(int(rows)))))
        return torch.from_numpy(self._store.mapped(starts[0], (len(held), *self._shape(int(held[0]))))[places.numpy()])

    def _made(self, rows: Tensor) -> Iterator[Tensor]:
        from shiftplug._adaptation.corruptions.formulas import corrupt  # SciPy is slow to import

        for chunk in rows.split(self._chunk):
            clean = self.clean.batch(chunk).clamp(0, 1)
            preset = choose_preset((clean.shape[1], clean.shape[2], clean.shape[3]))
            images = []
            for row, image in zip(chunk.tolist(), clean.permute(0, 2, 3, 1).double().numpy(), strict=True):
                rng = np.random.default_rng(
                    [CORRUPTIONS.index(self.corruption), self.severity, row % len(self), self.seed]
                )
                images.append(corrupt(image, self.corruption, self.severity, preset, rng))
            yield torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).contiguous()


def _frost_is_drawn() -> bool:
    from shiftplug._adaptation.corruptions import frost  # SciPy is slow to import

    if drawn := not frost.has_photographs():
        warnings.warn('frost is drawn; for the benchmark\'s photographs, pip install "shiftplug[frost]"', stacklevel=1)
    return drawn
