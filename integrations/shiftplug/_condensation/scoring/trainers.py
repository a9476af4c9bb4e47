"""What a scored network is trained on: a condensed set, or all the real data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shiftplug._condensation.class_images import ClassImages
from shiftplug._condensation.moments import normalize
from shiftplug._condensation.networks.architectures import Arch
from shiftplug._condensation.networks.augment import crop_scale_rotate, draw_dsa, may_flip
from shiftplug._condensation.networks.backprop import Backprop
from shiftplug._condensation.networks.full_training import (
    BATCH_SIZE,
    SGD,
    cached_convnet,
    check_trained,
    set_learning_rate,
    steps_on_all,
    train_on_all,
)
from shiftplug._condensation.networks.training import train_epoch
from shiftplug._condensation.plugin import FULL_DATA_EPOCHS
from shiftplug._condensation.scoring.training_sets import full_data_record, set_record
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.plugins.legacy import with_declarations
from shiftplug._core.random_state import seeded
from shiftplug._core.records import json_safe
from shiftplug._data.image_set import ImageSet

AUGMENTATIONS: dict[str, Callable[[Tensor], Tensor] | None] = {
    "none": None,
    "crop-scale-rotate": crop_scale_rotate,
    "dsa": lambda images: draw_dsa(images.shape[1:], len(images))(images),
    "dsa-no-flip": lambda images: draw_dsa(images.shape[1:], len(images), flip=False)(images),
}


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """How to train each network of one score."""

    arch: Arch
    fresh: Callable[[], nn.Module]
    augment: str
    epochs: int
    seed: int
    device: torch.device


class SetTrainer:
    def __init__(self, small: CondensedSet) -> None:
        present, self.labels = small.labels.unique(return_inverse=True)
        self.classes, self.present, self.moments = small.classes, present.tolist(), (small.mean, small.std)
        self.images, self.shape = small.images, tuple(small.images.shape[1:])
        self.record = set_record(small)

    def protocol(self, augment: str | None, epochs: int | None, test_source: str) -> tuple[str, int]:
        """The augmentation and the epochs; where they are left out, the papers'."""
        hints = with_declarations(self.record)["training"]
        if augment is None:
            mnist = "mnist" in (test_source, self.record.get("data", {}).get("source"))
            augment = hints.get("augment", "crop-scale-rotate" if mnist else "none")
            if augment not in AUGMENTATIONS:
                raise ShiftplugError(f"the set asks for the unknown augmentation {augment!r}; choose one with augment")
        if augment == "dsa" and not hints.get("flip", may_flip(self.classes)):
            augment = "dsa-no-flip"
        return augment, epochs or (300 if augment == "none" else 1000)

    def steps(self, epochs: int) -> int:
        return epochs

    def train(self, config: TrainingConfig, index: int, progress: Callable[[int], None]) -> nn.Module:
        images, labels = normalize(self.images, *self.moments).to(config.device), self.labels.to(config.device)
        how: dict[str, Any] = {
            "batch_size": BATCH_SIZE,
            "augment": AUGMENTATIONS[config.augment],
            "backprop": Backprop(),
        }
        with seeded(config.seed, 1, index, device=config.device):
            network = config.fresh().to(config.device)
            optimizer = torch.optim.SGD(network.parameters(), **SGD)
            for epoch in range(config.epochs):
                set_learning_rate(optimizer, epoch, config.epochs)
                train_epoch(network, optimizer, images, labels, **how)
                progress(epoch + 1)
        check_trained(network, f"{json_safe(config.arch)} on the set")
        return network


class FullDataTrainer:
    def __init__(self, real: ImageSet) -> None:
        self.data = data = ClassImages(real)
        self.classes, self.present = real.classes, real.labels.unique().tolist()
        self.moments, self.shape = (data.mean, data.std), tuple(data.shape)
        self.record = full_data_record(real, data.sha256)

    def protocol(self, augment: str | None, epochs: int | None, test_source: str) -> tuple[str, int]:
        no_flip = augment == "dsa" and not may_flip(self.classes)
        return "dsa-no-flip" if no_flip else augment or "none", epochs or FULL_DATA_EPOCHS

    def steps(self, epochs: int) -> int:
        return steps_on_all(self.data, epochs)

    def train(self, config: TrainingConfig, index: int, progress: Callable[[int], None]) -> nn.Module:
        data, seeds = self.data.to(config.device), (config.seed, 1, index)
        if (config.arch, config.augment, index) == ("convnet", "none", 0):  # the very network that the coresets use
            return cached_convnet(data, config.epochs, config.seed, config.device, lambda done, _: progress(done))[0]
        with seeded(*seeds):
            network = config.fresh().to(config.device)
        train_on_all(network, data, config.epochs, seeds, lambda done, _: progress(done), AUGMENTATIONS[config.augment])
        return network
