"""Makes each set of a comparison, from training images whose features are computed once."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from shiftplug._condensation.comparison.kept_sets import KeptSets
from shiftplug._condensation.comparison.known_features import KnownFeatures
from shiftplug._condensation.comparison.providers import RANDOM
from shiftplug._condensation.comparison.random_sets import random_set
from shiftplug._condensation.moments import channel_moments
from shiftplug._condensation.provide import providing
from shiftplug._condensation.run_backbones import RunBackbones
from shiftplug._condensation.scoring.pretrained.features import BackboneImages, FeatureCache, counting
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._core.fingerprints import code_fingerprint
from shiftplug._core.plugins.backbone_options import takes_backbone
from shiftplug._core.plugins.registry import Entry
from shiftplug._core.records import fingerprint
from shiftplug._core.runtime import Progress, ProgressBar
from shiftplug._data.image_set import Moments


class SetMaker:
    """`caches` has one for each backbone that the sets are made for."""

    def __init__(self, train: BackboneImages, caches: Sequence[FeatureCache], kept: KeptSets, bar: ProgressBar) -> None:
        self.train, self.caches, self.kept, self.bar = train, caches, kept, bar

    def drawn(self, ipc: int, seed: int) -> CondensedSet:
        """It is quicker to draw again than to read, so it is saved only for the user."""
        file = self._file(RANDOM, ipc, seed, code_fingerprint()) if self.kept.out else None
        return self.kept.get(file, lambda _: nullcontext(random_set(self.train, ipc, seed, self._moments)), sheet=False)

    def provided(self, entry: Entry, options: Mapping[str, Any], ipc: int, seed: int) -> CondensedSet:
        def making(checkpoint: Path | None, progress: Progress) -> AbstractContextManager[CondensedSet]:
            given = {**options, "backbone": self._backbones} if takes_backbone(entry) else options
            device = self.caches[0].backbone.device
            return providing(entry.full_name, self.train.source, given, ipc, seed, device, progress, checkpoint, True)

        code = RunBackbones([], managed=False).identity(entry, options)
        made_by = [entry.full_name, entry.version, options, code, [cache.identity for cache in self.caches]]
        with self.bar(f"Making {entry.name}, ipc {ipc}, seed {seed}") as progress:
            file = self._file(entry.name, ipc, seed, made_by)
            return self.kept.get(file, lambda checkpoint: making(checkpoint, progress), sheet=True)

    def _file(self, provider: str, ipc: int, seed: int, made_by: object) -> Path | None:
        data = [self.train.entry_hashes, fingerprint([self.train.labels]), self.train.classes, self.train.source.origin]
        return self.kept.file(f"{provider}-ipc{ipc}-seed{seed}", [data, made_by])

    @cached_property
    def _moments(self) -> Moments:
        return self.train.source.moments or channel_moments(self.train.pieces(torch.arange(len(self.train))))

    @cached_property
    def _backbones(self) -> list[KnownFeatures]:
        found = []
        for cache in self.caches:
            with self.bar(f"Reading the features of {cache.backbone.name}") as progress:
                features = cache.features(self.train, counting(progress, len(self.train)))
                found.append(KnownFeatures(cache.backbone, self.train, features))
        return found
