"""The condensation paper's score: train a fresh network on the small set, and test it on real images."""

import itertools
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shiftplug._condensation.networks.architectures import Arch, check_arch, network_factory
from shiftplug._condensation.networks.full_training import BATCH_SIZE, SGD
from shiftplug._condensation.scoring.test_set import TestSet
from shiftplug._condensation.scoring.trainers import AUGMENTATIONS, FullDataTrainer, SetTrainer, TrainingConfig
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._core.errors import ShiftplugError, whole_number
from shiftplug._core.limits import check_training_shape
from shiftplug._core.provenance import DataOrigin
from shiftplug._core.random_state import seeded
from shiftplug._core.records import environment, json_safe
from shiftplug._core.runtime import (
    Progress,
    choose_device,
    explain_out_of_memory,
    gradients_enabled,
    no_progress,
    without_autocast,
)
from shiftplug._data.datasets import Data, as_image_set
from shiftplug._reports.results import Score
from shiftplug._reports.run_cache import code_fingerprint
from shiftplug._reports.score_groups import accuracy_statistics, pooled

_LESS_MEMORY = "choose a smaller arch or another device, or use images of a smaller size"


def score(
    small: CondensedSet | Sequence[CondensedSet] | Data,
    test: Data,
    *,
    arch: Arch = "convnet",
    networks: int = 1,
    augment: str | None = None,
    epochs: int | None = None,
    limit: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: Progress | None = None,
) -> Score:
    """Train fresh networks on a condensed set, and test them on real images.

    Args:
        small: A condensed set; a list of them, whose networks all count in one mean; or any other Dataset, to train on
            all of it.
        test: A Dataset, or `(images, labels)`.
        arch: The networks' architecture, as `toolkit.build_network` takes it.
        networks: How many to train on each set.
        augment: "none", "crop-scale-rotate", "dsa" or "dsa-no-flip". Left out, what the set asks for; or else
            "crop-scale-rotate" for the data set named mnist, and "none" for any other, or for a whole data set.
        epochs: Left out, 300, or 1,000 with an augmentation; 2 for a whole data set.
        limit: The most test images to use.
        seed: The same seed gives the same networks.
        device: Where to work. Left out, a CUDA GPU if there is one.
        progress: Called with the steps done and the steps in all.

    Returns:
        A `Score`, with each network's accuracy in percent.

    Example:
        >>> shiftplug.score(small, test, arch="mlp", networks=2, epochs=30).accuracies
        [100.0, 100.0]
    """
    several = isinstance(small, list | tuple) and all(isinstance(each, CondensedSet) for each in small)
    sets = list(small) if several else [small]  # type: ignore[arg-type]
    if not sets:
        raise ShiftplugError("score takes one set or more")
    runs = plan([(each, epochs) for each in sets], test, [arch], networks, augment, limit, seed, device)
    if len({(run.config.augment, run.config.epochs) for run in runs}) > 1:
        raise ShiftplugError(
            "these sets have different protocols, so they have no common mean; choose one with augment"
        )
    report, ends = progress or no_progress, list(itertools.accumulate((run.steps for run in runs), initial=0))
    scores = [
        run.score(lambda done, _, before=before: report(before + done, ends[-1]))  # type: ignore[misc]
        for run, before in zip(runs, ends, strict=False)
    ]
    return pooled(scores)


@dataclass(frozen=True)
class ScoringRun:
    """One set on one architecture, checked and ready to run."""

    trainer: SetTrainer | FullDataTrainer
    config: TrainingConfig
    networks: int
    test: TestSet
    outputs: Tensor

    @property
    def steps(self) -> int:
        return self.networks * (self.trainer.steps(self.config.epochs) + self.test.pieces)

    @cached_property
    def provenance(self) -> dict[str, Any]:
        config, (mean, std) = self.config, self.trainer.moments
        record = {
            "set": self.trainer.record,
            "data": self.test.record(self.outputs),
            "preprocessing": {"mean": mean, "std": std},
            "seed": config.seed,
        }
        return json_safe(record | environment(config.device))

    @cached_property
    def key(self) -> object:
        """All that the score depends on."""
        config = self.config
        with seeded(0):
            network = config.fresh()
        return [
            self.provenance,
            config.arch,
            code_fingerprint(network),
            config.augment,
            config.epochs,
            self.networks,
        ]

    def score(self, progress: Progress) -> Score:
        config = self.config
        with explain_out_of_memory(_LESS_MEMORY), gradients_enabled(), without_autocast(config.device):
            accuracies = [self._accuracy(index, progress) for index in range(self.networks)]
        return Score(
            arch=json_safe(config.arch),
            **accuracy_statistics(accuracies),
            protocol={"augment": config.augment, "epochs": config.epochs, "batch_size": BATCH_SIZE, **SGD},
            provenance=self.provenance,
        )

    def _accuracy(self, index: int, progress: Progress) -> float:
        before = index * self.steps // self.networks
        network = self.trainer.train(self.config, index, lambda done: progress(before + done, self.steps))
        tested = itertools.count(before + self.trainer.steps(self.config.epochs) + 1)
        return self.test.accuracy(
            network, self.outputs, self.trainer.moments, lambda: progress(next(tested), self.steps)
        )


def plan(
    sets: Sequence[tuple[object, int | None]],
    test: Data,
    archs: Sequence[Arch],
    networks: int,
    augment: str | None,
    limit: int | None,
    seed: int,
    device: str | torch.device | None,
) -> list[ScoringRun]:
    """A trial of each set, for its epochs, on each architecture. Whatever is wrong with any is refused here."""
    for arch in archs:
        check_arch(arch)
    if augment is not None and augment not in AUGMENTATIONS:
        raise ShiftplugError(f"unknown augmentation {augment!r}; augmentations: {', '.join(AUGMENTATIONS)}")
    networks, seed = whole_number("networks", networks), whole_number("seed", seed, least=0)
    limit = None if limit is None else whole_number("limit", limit)
    on, runs = choose_device(device), []
    tests: dict[tuple[tuple[int, ...], bool], TestSet] = {}

    # A user's Dataset may draw random numbers.
    with explain_out_of_memory(_LESS_MEMORY), gradients_enabled(), without_autocast(on), seeded(seed, 0):
        real = as_image_set(test)
        for small, epochs in sets:
            trainer = _trainer(small)
            made_from, (channels, height, width) = trainer.record.get("data", {}), trainer.shape
            check_training_shape(trainer.shape, "the set")
            key = trainer.shape, "size" in made_from
            images = tests[key] = tests.get(key) or TestSet(real, *key, limit, seed)
            outputs = images.outputs(trainer.classes, trainer.present)
            if images.is_training_data(made_from.get("sha256"), outputs):
                warnings.warn(
                    "the test images are those that the set was made from; accuracy will look high", stacklevel=3
                )
            elif _overlaps(made_from, real.origin):
                warnings.warn(
                    "the set was made from some of the test images; condense and score with one holdout", stacklevel=3
                )
            given = None if epochs is None else whole_number("epochs", epochs)
            used, length = trainer.protocol(augment, given, real.origin["source"])
            for arch in archs:
                fresh = network_factory(arch, (channels, height, width), len(trainer.present))
                config = TrainingConfig(arch=arch, fresh=fresh, augment=used, epochs=length, seed=seed, device=on)
                runs.append(ScoringRun(trainer, config, networks, images, outputs))
    return runs


def _overlaps(made_from: DataOrigin, test: DataOrigin) -> bool:
    """A smaller share is held out from within a larger one."""
    if not ("holdout" in made_from or "holdout" in test) or "source" not in made_from:
        return False
    same = Path(made_from["source"]).resolve() == Path(test["source"]).resolve()
    if "holdout" in test:
        return same and made_from.get("holdout", 0) < test["holdout"]
    return same and Path(test["source"]).is_dir()  # a file, or a name, may have a test split of its own


def _trainer(small: object) -> SetTrainer | FullDataTrainer:
    if isinstance(small, str | os.PathLike):
        raise ShiftplugError(f"score takes a CondensedSet, not {type(small).__name__}; see CondensedSet.load")
    return SetTrainer(small) if isinstance(small, CondensedSet) else FullDataTrainer(as_image_set(small))  # type: ignore[arg-type]
