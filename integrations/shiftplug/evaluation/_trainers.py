"""What a scored network is trained on: a condensed set, or all the real data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shiftplug._options import WHOLE_EPOCHS
from shiftplug._records import fingerprint, plain
from shiftplug._runtime import seeded
from shiftplug.data._by_class import ClassImages
from shiftplug.data._condensed import CondensedSet
from shiftplug.data._sets import ImageSet
from shiftplug.toolkit import Backprop, draw_dsa, may_flip, normalize, train_epoch
from shiftplug.toolkit._architectures import Arch
from shiftplug.toolkit._augment import crop_scale_rotate
from shiftplug.toolkit._protocol import (
    BATCH_SIZE,
    SGD,
    cached_convnet,
    check_trained,
    set_rate,
    steps_on_all,
    train_on_all,
)

AUGMENTATIONS: dict[str, Callable[[Tensor], Tensor] | None] = {
    "none": None,
    "crop-scale-rotate": crop_scale_rotate,
    "dsa": lambda images: draw_dsa(images.shape[1:], len(images))(images),
    "dsa-no-flip": lambda images: draw_dsa(images.shape[1:], len(images), flip=False)(images),
}


@dataclass(frozen=True, kw_only=True)
class Lesson:
    """How to train each network of one score."""

    arch: Arch
    fresh: Callable[[], nn.Module]
    augment: str
    epochs: int
    seed: int
    device: torch.device


class OnSet:
    def __init__(self, small: CondensedSet) -> None:
        present, self.labels = small.labels.unique(return_inverse=True)
        self.classes, self.present, self.moments = small.classes, present.tolist(), (small.mean, small.std)
        self.images, self.shape = small.images, tuple(small.images.shape[1:])
        made = {key: value for key, value in small.provenance.items() if key != "loss"}
        self.record: dict[str, Any] = made | {
            "images": len(small),
            "classes": len(present),
            "sha256": fingerprint([small.images, small.labels]),
            "packed": small.packed,
        }

    def protocol(self, augment: str | None, epochs: int | None, test_source: str) -> tuple[str, int]:
        """The augmentation and the epochs; where they are left out, the papers'."""
        options = self.record.get("options", {})
        if augment is None:
            mnist = "mnist" in (test_source, self.record.get("data", {}).get("source"))
            augment = "dsa" if options.get("augment") == "dsa" else "crop-scale-rotate" if mnist else "none"
        if augment == "dsa" and not options.get("flip", may_flip(self.classes)):
            augment = "dsa-no-flip"
        return augment, epochs or (300 if augment == "none" else 1000)

    def steps(self, epochs: int) -> int:
        return epochs

    def train(self, lesson: Lesson, index: int, progress: Callable[[int], None]) -> nn.Module:
        images, labels = normalize(self.images, *self.moments).to(lesson.device), self.labels.to(lesson.device)
        how: dict[str, Any] = {
            "batch_size": BATCH_SIZE,
            "augment": AUGMENTATIONS[lesson.augment],
            "backprop": Backprop(),
        }
        with seeded(lesson.seed, 1, index, device=lesson.device):
            network = lesson.fresh().to(lesson.device)
            optimizer = torch.optim.SGD(network.parameters(), **SGD)
            for epoch in range(lesson.epochs):
                set_rate(optimizer, epoch, lesson.epochs)
                train_epoch(network, optimizer, images, labels, **how)
                progress(epoch + 1)
        check_trained(network, f"{plain(lesson.arch)} on the set")
        return network


class OnAll:
    def __init__(self, real: ImageSet) -> None:
        self.data = data = ClassImages(real)
        self.classes, self.present = real.classes, real.labels.unique().tolist()
        self.moments, self.shape = (data.mean, data.std), tuple(data.shape)
        made_from = real.origin | {"images": len(real), "sha256": data.sha256}
        self.record: dict[str, Any] = {
            "provider": "whole",
            "data": made_from,
            "images": len(real),
            "sha256": data.sha256,
        }

    def protocol(self, augment: str | None, epochs: int | None, test_source: str) -> tuple[str, int]:
        no_flip = augment == "dsa" and not may_flip(self.classes)
        return "dsa-no-flip" if no_flip else augment or "none", epochs or WHOLE_EPOCHS

    def steps(self, epochs: int) -> int:
        return steps_on_all(self.data, epochs)

    def train(self, lesson: Lesson, index: int, progress: Callable[[int], None]) -> nn.Module:
        data, seeds = self.data.to(lesson.device), (lesson.seed, 1, index)
        if (lesson.arch, lesson.augment, index) == ("convnet", "none", 0):  # the very network that the coresets use
            return cached_convnet(data, lesson.epochs, lesson.seed, lesson.device, lambda done, _: progress(done))[0]
        with seeded(*seeds):
            network = lesson.fresh().to(lesson.device)
        train_on_all(network, data, lesson.epochs, seeds, lambda done, _: progress(done), AUGMENTATIONS[lesson.augment])
        return network
