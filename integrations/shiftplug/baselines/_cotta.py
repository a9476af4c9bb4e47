"""CoTTA (Wang, Fink, Van Gool and Dai, CVPR 2022): a mean teacher, augmented when unsure, and random restoration."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from shiftplug.baselines._learner import Learner, cross_entropy, symmetric_cross_entropy
from shiftplug.toolkit import cotta_augment


class CoTTA(Learner):
    """`self.model` is the student."""

    def trainable(self, model: nn.Module) -> list[nn.Parameter]:
        # As in the authors' code, which leaves a transformer's class token and positions alone.
        return [p for name, p in model.named_parameters() if name.rpartition(".")[2] in ("weight", "bias")]

    def defaults(self, preset: str) -> dict[str, Any]:
        if preset == "imagenet":
            return {"optimizer": "sgd", "lr": 0.01, "restore": 0.001, "confidence": 0.1, "symmetric": True}
        confidence = 0.72 if self.classes >= 100 else 0.92  # CIFAR-100's, and CIFAR-10's
        return {"optimizer": "adam", "lr": 1e-3, "restore": 0.01, "confidence": confidence, "symmetric": False}

    def prepare(self, shape: tuple[int, int, int]) -> None:
        super().prepare(shape)
        self.source = copy.deepcopy(self.model).requires_grad_(False)
        self.teacher = copy.deepcopy(self.source)

    def classify(self, images: Tensor) -> Tensor:
        """Only the passes whose answer is used are run."""
        if self.source(images).softmax(dim=1).amax(dim=1).mean() >= self.settings["confidence"]:
            return self.teacher(images)
        copies = range(self.settings["augmentations"])
        return torch.stack([self.teacher(cotta_augment(images)) for _ in copies]).mean(dim=0)

    def step(self, images: Tensor) -> Tensor:
        target = self.classify(images)
        loss = symmetric_cross_entropy if self.settings["symmetric"] else cross_entropy
        self.descend(loss(self.model(images), target).mean())
        with torch.no_grad():
            for student, teacher, source in zip(
                *map(self.trainable, (self.model, self.teacher, self.source)), strict=True
            ):
                teacher.lerp_(student, 1 - self.settings["ema"])
                restored = torch.rand_like(student, dtype=torch.float32) < self.settings["restore"]
                student.copy_(source.where(restored, student))
        return target
