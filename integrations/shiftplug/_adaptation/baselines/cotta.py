"""CoTTA (Wang, Fink, Van Gool and Dai, CVPR 2022): a mean teacher, augmented when unsure, and random restoration."""

import copy
from dataclasses import dataclass
from typing import Annotated, Any, cast

import torch
from annotated_types import Gt
from torch import Tensor, nn

from shiftplug._adaptation.augment import cotta_augment, noise_like
from shiftplug._adaptation.baselines.gradient_method import GradientMethod, cross_entropy, symmetric_cross_entropy
from shiftplug._adaptation.baselines.options import SHARE, GradientOptions


@dataclass(frozen=True, kw_only=True)
class Options(GradientOptions):
    ema: Annotated[float, SHARE, "The share of itself that the teacher keeps at a step"] = 0.999
    restore: Annotated[float | None, SHARE, "The chance that a weight goes back to the source's at a step"] = None
    confidence: Annotated[float | None, SHARE, "The source model's mean confidence below which it augments"] = None
    augmentations: Annotated[int, Gt(0), "The augmented copies that the teacher then averages"] = 32
    symmetric: Annotated[bool | None, "Use the symmetric cross-entropy; left out, the preset's"] = None


QUICK_OPTIONS = {"augmentations": 2}


class CoTTA(GradientMethod[Options], seed_globals=False):
    """`self.model` is the student."""

    options_type = Options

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
        if self.source(images).softmax(dim=1).amax(dim=1).mean() >= cast(float, self.options.confidence):
            return self.teacher(images)
        copies = range(self.options.augmentations)
        return torch.stack([self.teacher(cotta_augment(images, self.generator)) for _ in copies]).mean(dim=0)

    def build_frozen(self) -> nn.Module:
        """The teacher, with no augmentation: that is chosen for a whole batch, and is random."""
        return self.teacher

    def step(self, images: Tensor) -> Tensor:
        target = self.classify(images)
        loss = symmetric_cross_entropy if self.options.symmetric else cross_entropy
        self.descend(loss(self.model(images), target).mean())
        with torch.no_grad():
            for student, teacher, source in zip(
                *map(self.trainable, (self.model, self.teacher, self.source)), strict=True
            ):
                teacher.lerp_(student, 1 - self.options.ema)
                restored = noise_like(student, self.generator, normal=False) < cast(float, self.options.restore)
                student.copy_(source.where(restored, student))
        return target
