"""The runs of a score that trains fresh networks: each set on each architecture."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shiftplug._condensation.class_images import ClassImages, training_shape
from shiftplug._condensation.moments import normalize
from shiftplug._condensation.networks.architectures import Arch, check_arch, network_factory
from shiftplug._condensation.networks.augment import check_augment, may_flip
from shiftplug._condensation.networks.backprop import Backprop
from shiftplug._condensation.networks.training import (
    cached_convnet,
    check_trained,
    steps_on_all,
    train_on_all,
    train_step,
    usual_epochs,
)
from shiftplug._condensation.scoring.cautions import warn_if_made_for_backbone
from shiftplug._condensation.scoring.test_set import TestSet, as_split_for, check_same_shape, read_like_set, unseen
from shiftplug._condensation.scoring.training_sets import full_data_record, set_record, training_set
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._condensation.sets.packing import pack
from shiftplug._condensation.training import Recipe, Training, check_protocol, recipe_of, with_flip
from shiftplug._core.errors import ShiftplugError, whole_number
from shiftplug._core.fingerprints import content_fingerprint
from shiftplug._core.limits import check_training_shape
from shiftplug._core.provenance import SetRecord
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
from shiftplug._data.class_matching import as_outputs
from shiftplug._data.datasets import Data, as_classified
from shiftplug._data.image_set import ImageSet
from shiftplug._reports.results import Score
from shiftplug._reports.score_groups import accuracy_statistics

# Random real images, treated as a condensed set's are. What the set scores above them is its images' own gain.


class RandomImages:
    """The images of `real`, for sets of `shape` (C, H, W). `resized` is as for a `TestSet`."""

    def __init__(self, real: ImageSet, shape: tuple[int, ...], resized: bool) -> None:
        self.real, self.data = real, ClassImages(read_like_set(real, shape, resized))
        check_same_shape(shape, self.data.shape, "those to draw at random")
        self.record = real.origin | {"images": len(real), "sha256": self.data.sha256}

    def classes_of(self, small: CondensedSet) -> list[int]:
        """For each class that `small` has, its number in the real data."""
        present = small.labels.unique().tolist()
        outputs = as_outputs(self.real.labels.unique(), self.real.classes, small.classes, present).tolist()
        if missing := [small.classes[label] for place, label in enumerate(present) if place not in outputs]:
            raise ShiftplugError(f"the images to draw at random have none of the set's class {missing[0]!r}")
        return [outputs.index(place) for place in range(len(present))]

    def draw(self, small: CondensedSet, soft: bool, seed: int, index: int, device: torch.device) -> CondensedSet:
        """As many images of each class as `small` has, with its packing, whitening and settings.

        `soft` labels are the predictions of a ConvNet that is trained on all the data, as in DD-Ranking.
        """
        classes, present = self.classes_of(small), small.labels.unique()
        images = torch.empty_like(small.images)
        with seeded(seed, 2, index):
            for label, own in zip(present, classes, strict=True):
                count = int((small.labels == label).sum())
                drawn = self.data.sample(own, count)
                images[small.labels == label] = drawn[torch.arange(count) % len(drawn)]
        soft_labels = None
        if soft:
            teacher, _ = cached_convnet(self.data.to(device), usual_epochs(self.data), seed, device, no_progress)
            logits = Backprop().logits(teacher, normalize(images, self.data.mean, self.data.std).to(device)).cpu()
            soft_labels = torch.zeros(len(small), len(small.classes))
            soft_labels[:, present] = logits[:, classes].softmax(1)
        return CondensedSet(
            pack(images, sharp=small.whitening is not None) if small.packed else images,
            small.slot_labels,
            small.classes,
            mean=small.mean,
            std=small.std,
            provenance=small.provenance,
            packed=small.packed,
            whitening=small.whitening,
            soft_labels=soft_labels,
        )


# What a scored network is trained on: a condensed set, or all the real data.


Trained = tuple[nn.Module, Callable[[Tensor], Tensor]]  # a network, and what its test images need


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """How to train each network of one score."""

    arch: Arch
    fresh: Callable[[], nn.Module]
    recipe: Recipe
    amp: bool
    seed: int
    device: torch.device


class SetTrainer:
    def __init__(self, small: CondensedSet) -> None:
        self.small, self.classes, self.present = small, small.classes, small.labels.unique().tolist()
        self.moments, self.shape = (small.mean, small.std), tuple(small.images.shape[1:])
        self.record = set_record(small)

    def recipe(self, protocol: str, augment: str | None, epochs: int | None, test_source: str) -> Recipe:
        return recipe_of(self.small, protocol, augment, epochs, test_source)

    def steps(self, recipe: Recipe) -> int:
        return recipe.epochs

    def train(self, config: TrainingConfig, index: int, progress: Callable[[int], None]) -> Trained:
        training, seen = Training._with_recipe(self._renumbered(), config.recipe), 0
        with seeded(config.seed, 1, index, device=config.device):
            network = config.fresh().to(config.device).train()
            optimizer, schedule = training.optimizer(network)
            for inputs, targets in training.batches(network):
                train_step(network, optimizer, inputs, targets, Backprop(amp=config.amp))
                schedule.step()
                if (seen := seen + len(inputs)) % len(self.small) == 0:
                    progress(seen // len(self.small))
        check_trained(network, f"{json_safe(config.arch)} on the set")
        return network, training.preprocess

    def _renumbered(self) -> CondensedSet:
        """The set with only the classes that it has images of, since the network has no other outputs."""
        small = copy.copy(self.small)
        present, small.labels = small.labels.unique(return_inverse=True)
        small.classes = [self.classes[label] for label in self.present]
        if small.soft_labels is not None:
            small.soft_labels = F.normalize(small.soft_labels[:, present], p=1)
        return small


class FullDataTrainer:
    def __init__(self, real: ImageSet) -> None:
        self.data = data = ClassImages(real)
        self.classes, self.present = real.classes, real.labels.unique().tolist()
        self.moments, self.shape = (data.mean, data.std), tuple(data.shape)
        self.record = full_data_record(real, data.sha256)

    def recipe(self, protocol: str, augment: str | None, epochs: int | None, test_source: str) -> Recipe:
        augment = with_flip(augment or "none", may_flip(self.classes))
        return Recipe(augment=augment, epochs=epochs or usual_epochs(self.data))

    def steps(self, recipe: Recipe) -> int:
        return steps_on_all(self.data, recipe.epochs)

    def train(self, config: TrainingConfig, index: int, progress: Callable[[int], None]) -> Trained:
        data, seeds, recipe = self.data.to(config.device), (config.seed, 1, index), config.recipe
        network: nn.Module
        if (config.arch, recipe.augment, config.amp, index) == ("convnet", "none", False, 0):  # as the coresets use
            network, _ = cached_convnet(data, recipe.epochs, config.seed, config.device, lambda done, _: progress(done))
        else:
            with seeded(*seeds):
                network = config.fresh().to(config.device)
            train_on_all(network, data, recipe.epochs, seeds, lambda n, _: progress(n), recipe.augment, amp=config.amp)
        return network, partial(normalize, mean=data.mean, std=data.std)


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
