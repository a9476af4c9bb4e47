"""A clean set under one corruption, made on demand and cached on disk."""

import copy
import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from shiftplug._errors import ShiftplugError
from shiftplug._files import cache_folder
from shiftplug.data._corruptions import corrupt
from shiftplug.data._npy import mapped, write_bytes_npy
from shiftplug.data._preprocessing import Preprocessing
from shiftplug.data._sets import ImageSet
from shiftplug.data._severities import CORRUPTIONS
from shiftplug.toolkit._presets import choose_preset

RECIPE = 1  # raise it whenever a corruption's output changes: it is part of each cached file's name
_CHUNK = 16  # images in memory at once


class Regenerated(ImageSet):
    """Each image has its own generator, so it is the same in any batch, order or limit, cached or not."""

    def __init__(self, clean: ImageSet, seed: int) -> None:
        super().__init__(clean.labels, clean.classes, clean.origin["source"])
        self.clean, self.seed, self.corruption = clean, seed, CORRUPTIONS[0]
        self.preprocessing = clean.preprocessing
        self._digests: dict[tuple[Preprocessing, bytes], str] = {}  # of clean images; all copies share it
        self._cached: tuple[Path, Tensor] | None = None  # a file, and its rows in rising order

    def under(self, corruption: str, severity: int) -> Self:
        changed = copy.copy(self)
        changed.corruption, changed.severity, changed._cached = corruption, severity, None
        made = {"corruption": corruption, "severity": severity, "seed": self.seed, "recipe": RECIPE}
        changed.origin = self.origin | {"kind": "regenerated"} | made
        return changed

    def at_severity(self, severity: int) -> Self:
        return self.under(self.corruption, severity)

    def fitted(self, preprocessing: Preprocessing) -> Self:
        """As the benchmarks were made: photographs are resized first, but small images are enlarged afterwards."""
        fitted = super().fitted(preprocessing)
        fitted._cached, fitted.clean = None, self.clean.fitted(preprocessing)
        if preprocessing.size is not None:
            own = self.clean.fitted(replace(self.clean.preprocessing, channels=preprocessing.channels))
            channels, height, width = own[0][0].shape
            if choose_preset((channels, height, width)) == "cifar" and min(height, width) < min(preprocessing.size):
                fitted.clean = own
        return fitted

    def labelled_for(self, outputs: int) -> Self:
        relabelled, clean = copy.copy(self), self.clean.labelled_for(outputs)
        relabelled.labels, relabelled.classes = clean.labels, clean.classes
        return relabelled

    def order(self) -> Tensor:
        return self.clean.order()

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
        name = f"{self.corruption}-{self.severity}-seed{self.seed}-recipe{RECIPE}-{self._digest(rows)[:32]}.npy"
        return cache_folder() / "regenerated" / name, (len(rows), *self.clean.read(rows[:1]).shape[1:])

    def cached(self, rows: Tensor) -> bool:
        rows, self._cached = rows.unique(), None
        path, shape = self._file(rows)
        with suppress(ShiftplugError):  # absent or damaged
            if mapped(path).shape == shape:
                self._cached = path, rows
        return self._cached is not None

    def cache(self, rows: Tensor) -> None:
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
        return self.resized(torch.from_numpy(mapped(path)[torch.searchsorted(held, rows).numpy()]))

    def _made(self, rows: Tensor) -> Iterator[Tensor]:
        assert self.severity is not None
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
