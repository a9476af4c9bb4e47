"""The runs of a score that trains fresh networks: each set on each architecture."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from shiftplug._condensation.networks.architectures import Arch, check_arch, network_factory
from shiftplug._condensation.networks.augment import check_augment
from shiftplug._condensation.scoring.cautions import warn_if_made_for_backbone
from shiftplug._condensation.scoring.leaks import as_split_for, unseen
from shiftplug._condensation.scoring.random_images import RandomImages
from shiftplug._condensation.scoring.test_set import TestSet
from shiftplug._condensation.scoring.trainers import FullDataTrainer, SetTrainer, TrainingConfig
from shiftplug._condensation.scoring.training_sets import training_set
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._condensation.stored_images import training_shape
from shiftplug._condensation.training.recipe import check_protocol
from shiftplug._core.errors import whole_number
from shiftplug._core.fingerprints import content_fingerprint
from shiftplug._core.limits import check_training_shape
from shiftplug._core.provenance import SetRecord
from shiftplug._core.random_state import seeded
from shiftplug._core.records import environment, json_safe
from shiftplug._core.runtime import Progress, choose_device, explain_out_of_memory, gradients_enabled, without_autocast
from shiftplug._data.datasets import Data, as_classified
from shiftplug._data.image_set import ImageSet
from shiftplug._reports.results import Score
from shiftplug._reports.score_groups import accuracy_statistics

_LESS_MEMORY = "choose a smaller arch or another device, or use images of a smaller size"


@dataclass(frozen=True)
class ScoringRun:
    """One set on one architecture, checked and ready to run."""

    trainer: SetTrainer | FullDataTrainer
    config: TrainingConfig
    networks: int
    test: TestSet
    outputs: Tensor
    random: RandomImages | None  # if each network is also trained on random images

    @property
    def record(self) -> SetRecord:
        return self.trainer.record

    @property
    def network(self) -> str:
        return json_safe(self.config.arch)

    @property
    def class_count(self) -> int:
        return len(self.trainer.present)

    @property
    def steps(self) -> int:
        return self.networks * (1 if self.random is None else 2) * self._steps_each

    @property
    def _steps_each(self) -> int:
        return self.trainer.steps(self.config.recipe) + self.test.pieces

    @property
    def protocol(self) -> dict[str, Any]:
        return self.config.recipe.record | ({"amp": True} if self.config.amp else {})

    @cached_property
    def provenance(self) -> dict[str, Any]:
        config, (mean, std) = self.config, self.trainer.moments
        record = {
            "set": self.trainer.record,
            "data": self.test.record(self.outputs),
            "preprocessing": {"mean": mean, "std": std},
            "seed": config.seed,
        }
        if (code := content_fingerprint(config.arch)) != self.network:  # the user's own
            record["network_code"] = code
        if self.random is not None:
            record["random_from"] = self.random.record
        return json_safe(record | environment(config.device))

    @cached_property
    def key(self) -> object:
        """All that the score depends on."""
        config = self.config
        with seeded(0):
            network = config.fresh()
        return [self.provenance, config.arch, content_fingerprint(network), self.protocol, self.networks]

    def score(self, progress: Progress) -> Score:
        config = self.config
        with explain_out_of_memory(_LESS_MEMORY), gradients_enabled(), without_autocast(config.device):
            accuracies = [self._accuracy(self.trainer, index, index, progress) for index in range(self.networks)]
            of_random = [
                self._accuracy(trainer, index, self.networks + index, progress)
                for index, trainer in enumerate(self._random_trainers())
            ]
        statistics = accuracy_statistics(accuracies, of_random)
        return Score(arch=self.network, **statistics, protocol=self.protocol, provenance=self.provenance)

    def _random_trainers(self) -> Iterator[SetTrainer]:
        """Each network gets a draw of its own, since draws differ more than networks do."""
        if self.random is not None and isinstance(self.trainer, SetTrainer):
            small, config = self.trainer.small, self.config
            for index in range(self.networks):
                yield SetTrainer(self.random.draw(small, config.recipe.soft_labels, config.seed, index, config.device))

    def _accuracy(self, trainer: SetTrainer | FullDataTrainer, index: int, finished: int, progress: Progress) -> float:
        before = finished * self._steps_each
        network, preprocess = trainer.train(self.config, index, lambda done: progress(before + done, self.steps))
        tested = itertools.count(before + trainer.steps(self.config.recipe) + 1)
        return self.test.accuracy(network, self.outputs, preprocess, lambda: progress(next(tested), self.steps))


def plan(
    sets: Sequence[tuple[object, int | None]],
    test: Data,
    archs: Sequence[Arch],
    networks: int,
    augment: str | None,
    limit: int | None,
    seed: int,
    device: str | torch.device | None,
    *,
    protocol: str,
    random_from: Data | None,
    amp: bool,
) -> list[ScoringRun]:
    """A run of each set, for its epochs, on each architecture. Whatever is wrong with any is refused here."""
    for arch in archs:
        check_arch(arch)
    check_augment(augment)
    check_protocol(protocol)
    networks, seed = whole_number("networks", networks), whole_number("seed", seed, least=0)
    on, runs = choose_device(device), []
    tests: dict[tuple[tuple[int, ...], bool], TestSet] = {}
    drawn_from: dict[tuple[tuple[int, ...], bool], RandomImages] = {}

    # A user's Dataset may draw random numbers.
    with explain_out_of_memory(_LESS_MEMORY), gradients_enabled(), without_autocast(on), seeded(seed, 0):
        given_sets = [small for small, _ in sets]
        for each in given_sets:
            if isinstance(each, ImageSet):  # before every image is read
                training_shape(each)
        drawn = [] if random_from is None else [as_split_for(given_sets, as_classified(random_from))]
        real = unseen(as_classified(test), [*given_sets, *drawn], limit, seed)
        for small, epochs in sets:
            found = training_set(as_split_for(given_sets, small), lambda folder: folder, real.classes)
            trainer = SetTrainer(found) if isinstance(found, CondensedSet) else FullDataTrainer(found)
            made_from, (channels, height, width) = trainer.record.get("data", {}), trainer.shape
            check_training_shape(trainer.shape, "the set")
            key = trainer.shape, "size" in made_from or "backbones" in trainer.record
            images = tests[key] = tests.get(key) or TestSet(real, *key, seed)
            outputs = images.outputs(trainer.classes, trainer.present)
            warn_if_made_for_backbone(trainer.record)
            given = None if epochs is None else whole_number("epochs", epochs)
            recipe = trainer.recipe(protocol, augment, given, real.origin["source"])
            random = None
            if drawn and isinstance(found, CondensedSet):
                random = drawn_from[key] = drawn_from.get(key) or RandomImages(drawn[0], *key)
                random.classes_of(found)
            for arch in archs:
                fresh = network_factory(arch, (channels, height, width), len(trainer.present))
                config = TrainingConfig(arch=arch, fresh=fresh, recipe=recipe, amp=amp, seed=seed, device=on)
                runs.append(ScoringRun(trainer, config, networks, images, outputs, random))
    return runs
