"""The condensation paper's score: train a fresh network on the small set, and test it on real images."""

import itertools
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from shiftplug._errors import ShiftplugError, whole_number
from shiftplug._limits import check_training_shape
from shiftplug._records import environment, plain
from shiftplug._runtime import Progress, choose_device, learning, no_progress, seeded
from shiftplug.data._condensed import CondensedSet
from shiftplug.data._wrap import Data, as_image_set
from shiftplug.evaluation._journal import made_of
from shiftplug.evaluation._results import Score
from shiftplug.evaluation._score_groups import pooled, summary
from shiftplug.evaluation._test_set import TestSet
from shiftplug.evaluation._trainers import AUGMENTATIONS, Lesson, OnAll, OnSet
from shiftplug.toolkit._architectures import Arch, check_arch, network_factory
from shiftplug.toolkit._protocol import BATCH_SIZE, SGD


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
    """Train `networks` fresh networks on `small`, and test each on `test`, or on `limit` of its images.

    `small` is a condensed set; or a list of them, whose networks all count in one mean; or any other Dataset, to
    train on all of it. Left out, `augment` and `epochs` are the papers': "dsa" for a set that was made with it, or
    "crop-scale-rotate" for the data set named mnist, both for 1,000 epochs; otherwise "none", for 300. A whole data
    set gets "none", for 2.
    """
    several = isinstance(small, list | tuple) and all(isinstance(each, CondensedSet) for each in small)
    sets = list(small) if several else [small]  # type: ignore[arg-type]
    if not sets:
        raise ShiftplugError("score takes one set or more")
    trials = plan([(each, epochs) for each in sets], test, [arch], networks, augment, limit, seed, device)
    if len({(trial.lesson.augment, trial.lesson.epochs) for trial in trials}) > 1:
        raise ShiftplugError(
            "these sets have different protocols, so they have no common mean; choose one with augment"
        )
    report, ends = progress or no_progress, list(itertools.accumulate((trial.steps for trial in trials), initial=0))
    scores = [
        trial.run(lambda done, _, before=before: report(before + done, ends[-1]))  # type: ignore[misc]
        for trial, before in zip(trials, ends, strict=False)
    ]
    return pooled(scores)


@dataclass(frozen=True)
class Trial:
    """One set on one architecture, checked and ready to run."""

    trainer: OnSet | OnAll
    lesson: Lesson
    networks: int
    test: TestSet
    outputs: Tensor

    @property
    def steps(self) -> int:
        return self.networks * (self.trainer.steps(self.lesson.epochs) + self.test.pieces)

    @cached_property
    def provenance(self) -> dict[str, Any]:
        lesson, (mean, std) = self.lesson, self.trainer.moments
        record = {
            "set": self.trainer.record,
            "data": self.test.record(self.outputs),
            "preprocessing": {"mean": mean, "std": std},
            "seed": lesson.seed,
        }
        return plain(record | environment(lesson.device))

    @cached_property
    def key(self) -> object:
        """All that the score depends on."""
        lesson = self.lesson
        with seeded(0):
            network = lesson.fresh()
        return [
            self.provenance,
            lesson.arch,
            made_of(network),
            lesson.augment,
            lesson.epochs,
            self.networks,
        ]

    def run(self, progress: Progress) -> Score:
        lesson = self.lesson
        with learning():
            accuracies = [self._accuracy(index, progress) for index in range(self.networks)]
        return Score(
            arch=plain(lesson.arch),
            **summary(accuracies),
            protocol={"augment": lesson.augment, "epochs": lesson.epochs, "batch_size": BATCH_SIZE, **SGD},
            provenance=self.provenance,
        )

    def _accuracy(self, index: int, progress: Progress) -> float:
        before = index * self.steps // self.networks
        network = self.trainer.train(self.lesson, index, lambda done: progress(before + done, self.steps))
        tested = itertools.count(before + self.trainer.steps(self.lesson.epochs) + 1)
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
) -> list[Trial]:
    """A trial of each set, for its epochs, on each architecture. Whatever is wrong with any is refused here."""
    for arch in archs:
        check_arch(arch)
    if augment is not None and augment not in AUGMENTATIONS:
        raise ShiftplugError(f"unknown augmentation {augment!r}; augmentations: {', '.join(AUGMENTATIONS)}")
    networks, seed = whole_number("networks", networks), whole_number("seed", seed, least=0)
    limit = None if limit is None else whole_number("limit", limit)
    on, trials = choose_device(device), []
    tests: dict[tuple[tuple[int, ...], bool], TestSet] = {}

    with learning(), seeded(seed, 0):  # a user's Dataset may draw random numbers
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
            given = None if epochs is None else whole_number("epochs", epochs)
            used, length = trainer.protocol(augment, given, real.origin["source"])
            for arch in archs:
                fresh = network_factory(arch, (channels, height, width), len(trainer.present))
                lesson = Lesson(arch=arch, fresh=fresh, augment=used, epochs=length, seed=seed, device=on)
                trials.append(Trial(trainer, lesson, networks, images, outputs))
    return trials


def _trainer(small: object) -> OnSet | OnAll:
    if isinstance(small, str | os.PathLike):
        raise ShiftplugError(f"score takes a CondensedSet, not {type(small).__name__}; see CondensedSet.load")
    return OnSet(small) if isinstance(small, CondensedSet) else OnAll(as_image_set(small))  # type: ignore[arg-type]
