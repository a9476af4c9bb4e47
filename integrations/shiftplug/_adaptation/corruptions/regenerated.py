"""A clean set under one corruption, made on demand and cached on disk."""

import copy
import hashlib
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from shiftplug._adaptation.corruptions.severities import CORRUPTIONS, CorruptedSet
from shiftplug._adaptation.presets import choose_preset
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import cache_folder
from shiftplug._core.provenance import DataOrigin
from shiftplug._data.image_set import ImageSet
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._data.readers.npy import memory_map, write_bytes_npy

RECIPE = 1  # raise it whenever a corruption's output changes: it is part of each cached file's name
_CHUNK = 16  # images in memory at once


class Regenerated(CorruptedSet):
    """Each image has its own generator, so it is the same in any batch, order or limit, cached or not."""

    def __init__(self, clean: ImageSet, seed: int) -> None:
        super().__init__(clean.labels, clean.classes, clean.origin["source"], clean.numbers)
        self.clean, self.seed, self.corruption = clean, seed, CORRUPTIONS[0]
        self.preprocessing, self.findings = (
            clean.preprocessing,
            clean.findings.noting("the corruptions are regenerated"),
        )
        self._digests: dict[tuple[Preprocessing, bytes], str] = {}  # of clean images; all copies share it
        self._cached: tuple[Path, Tensor] | None = None  # a file, and its rows in rising order

    def with_corruption(self, corruption: str, severity: int) -> Self:
        changed = copy.copy(self)
        changed.corruption, changed.severity, changed._cached = corruption, severity, None
        made = DataOrigin(kind="regenerated", corruption=corruption, severity=severity, seed=self.seed, recipe=RECIPE)
        if corruption == "frost" and _frost_is_drawn():
            made["frost"] = "drawn"
        if "holdout" in self.clean.origin:
            made["holdout"] = self.clean.origin["holdout"]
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
            channels, height, width = own[0][0].shape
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

    def _digest(self, rows: Tensor) -> str:
        key = self.clean.preprocessing, rows.numpy().tobytes()
        if key not in self._digests:
            digest = hashlib.sha256(key[1])
            for chunk in rows.split(_CHUNK):
                images = self.clean.read(chunk)
                digest.update(str(images.shape).encode() + images.numpy().tobytes())
            self._digests[key] = digest.hexdigest()
        return self._digests[key]

    def _file(self, rows: Tensor) -> tuple[Path, tuple[int, ...]]:
        kind = "drawn-frost" if "frost" in self.origin else self.corruption
        name = f"{kind}-{self.severity}-seed{self.seed}-recipe{RECIPE}-{self._digest(rows)[:32]}.npy"
        return cache_folder() / "regenerated" / name, (len(rows), *self.clean.read(rows[:1]).shape[1:])

    def cached(self, rows: Tensor) -> bool:
        """Whether `rows` are in the cache. If so, they are read from there from now on."""
        rows, self._cached = rows.unique(), None
        path, shape = self._file(rows)
        with suppress(ShiftplugError):  # absent or damaged
            if memory_map(path).shape == shape:
                self._cached = path, rows
        return self._cached is not None

    def cache(self, rows: Tensor) -> None:
        """Regenerate `rows` into the cache."""
        rows = rows.unique()
        path, shape = self._file(rows)
        try:
            write_bytes_npy(path, shape, self._made(rows))
        except ShiftplugError as error:
            raise ShiftplugError(f"{error}; SHIFTPLUG_CACHE names another folder for regenerated images") from error
        self._cached = path, rows

    def read(self, rows: Tensor) -> Tensor:
        if self._cached is None or not torch.isin(rows, self._cached[1]).all():
            return self.resized(torch.cat(list(self._made(rows))))
        path, held = self._cached
        return self.resized(torch.from_numpy(memory_map(path)[torch.searchsorted(held, rows).numpy()]))

    def _made(self, rows: Tensor) -> Iterator[Tensor]:
        from shiftplug._adaptation.corruptions.formulas import corrupt  # SciPy is slow to import

        for chunk in rows.split(_CHUNK):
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
