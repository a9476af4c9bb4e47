"""What a scored network is trained on: a condensed set, or all the real data."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shiftplug._condensation.class_images import ClassImages
from shiftplug._condensation.moments import normalize
from shiftplug._condensation.networks.architectures import Arch
from shiftplug._condensation.networks.augment import may_flip
from shiftplug._condensation.networks.backprop import Backprop
from shiftplug._condensation.networks.full_training import (
    cached_convnet,
    check_trained,
    steps_on_all,
    train_on_all,
    usual_epochs,
)
from shiftplug._condensation.networks.training import train_step
from shiftplug._condensation.scoring.training_sets import full_data_record, set_record
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._condensation.training.recipe import Recipe, recipe_of, with_flip
from shiftplug._condensation.training.training import Training
from shiftplug._core.random_state import seeded
from shiftplug._core.records import json_safe
from shiftplug._data.image_set import ImageSet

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
