"""CoTTA (Wang, Fink, Van Gool and Dai, CVPR 2022): a mean teacher, augmented when unsure, and random restoration."""

import copy
from dataclasses import dataclass
from typing import Annotated, Any, cast

import torch
import torch.nn.functional as F
from annotated_types import Gt
from torch import Tensor, nn

from shiftplug._adaptation.augment import VIEWS, averaged_logits, check_scales, cotta_augment, noise_like
from shiftplug._adaptation.baselines.gradient_method import GradientMethod, cross_entropy, symmetric_cross_entropy
from shiftplug._adaptation.baselines.options import SHARE, GradientOptions
from shiftplug._models.norm_layers import use_stored_statistics
from shiftplug._models.tasks.choice import SEGMENTATION


@dataclass(frozen=True, kw_only=True)
class Options(GradientOptions):
    ema: Annotated[float, SHARE, "The share of itself that the teacher keeps at a step"] = 0.999
    restore: Annotated[float | None, SHARE, "The chance that a weight goes back to the source's at a step"] = None
    confidence: Annotated[
        float | None, SHARE, "The source's confidence in a batch or pixel below which it augments"
    ] = None
    augmentations: Annotated[int, Gt(0), "The copies that the teacher then averages; at most 14 in segmentation"] = 32
    symmetric: Annotated[bool | None, "Use the symmetric cross-entropy; left out, the preset's"] = None


QUICK_OPTIONS = {"augmentations": 2}


class CoTTA(GradientMethod[Options], seed_globals=False, tasks=("classification", "segmentation")):
    """`self.model` is the student."""

    options_type = Options

    def trainable(self, model: nn.Module) -> list[nn.Parameter]:
        # As in the authors' code, which leaves a transformer's class token and positions alone.
        return [p for name, p in model.named_parameters() if name.rpartition(".")[2] in ("weight", "bias")]

    def defaults(self, preset: str) -> dict[str, Any]:
        if preset == "segmentation":
            return {"optimizer": "adam", "lr": 6e-5 / 8, "restore": 0.01, "confidence": 0.69, "symmetric": False}
        if preset == "imagenet":
            return {"optimizer": "sgd", "lr": 0.01, "restore": 0.001, "confidence": 0.1, "symmetric": True}
        confidence = 0.72 if self.classes >= 100 else 0.92  # CIFAR-100's, and CIFAR-10's
        return {"optimizer": "adam", "lr": 1e-3, "restore": 0.01, "confidence": confidence, "symmetric": False}

    def prepare(self, shape: tuple[int, int, int]) -> None:
        super().prepare(shape)
        if self.options.preset == "segmentation":  # the authors' segmentation code stays in eval mode
            use_stored_statistics(self.model)
        if self.model.task == SEGMENTATION:
            self.views = VIEWS[: self.options.augmentations]
            check_scales(self.model, self.model.blank_images(shape), self.views)
        self.source = copy.deepcopy(self.model).requires_grad_(False)
        self.teacher = copy.deepcopy(self.source)

    def classify(self, images: Tensor) -> Tensor:
        """Only the passes whose answer is used are run."""
        confidence = self.source(images).softmax(dim=1).amax(dim=1)
        if self.model.task == SEGMENTATION:
            return self._segment(images, sure=confidence[:, None] > cast(float, self.options.confidence))
        if confidence.mean() >= cast(float, self.options.confidence):
            return self.teacher(images)
        copies = range(self.options.augmentations)
        return torch.stack([self.teacher(cotta_augment(images, self.generator)) for _ in copies]).mean(dim=0)

    def _segment(self, images: Tensor, sure: Tensor) -> Tensor:
        """The teacher's logits where the source model is `sure` of a pixel, and its mean over the views elsewhere."""
        plain = self.teacher(images)
        return plain if sure.all() else plain.where(sure, averaged_logits(self.teacher, images, plain, self.views))

    def build_frozen(self) -> nn.Module:
        """The teacher, with no augmentation: that needs the source model too, and for a classifier it is random."""
        return self.teacher

    def step(self, images: Tensor) -> Tensor:
        target = self.classify(images)
        self.descend(self._loss(self.model(images), target))
        with torch.no_grad():
            for student, teacher, source in zip(
                *map(self.trainable, (self.model, self.teacher, self.source)), strict=True
            ):
                teacher.lerp_(student, 1 - self.options.ema)
                restored = noise_like(student, self.generator, normal=False) < cast(float, self.options.restore)
                student.copy_(source.where(restored, student))
        return target

    def _loss(self, logits: Tensor, target: Tensor) -> Tensor:
        if self.options.symmetric:
            return symmetric_cross_entropy(logits, target).mean()
        if self.model.task == SEGMENTATION:  # the authors train on the teacher's mask, and not on its probabilities
            return F.cross_entropy(logits, SEGMENTATION.predictions(target))
        return cross_entropy(logits, target).mean()
