"""CoTTA (Wang, Fink, Van Gool and Dai, CVPR 2022): a mean teacher, augmentation and stochastic restoration."""

import copy
import math
from collections.abc import Sequence
from itertools import product
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shiftplug._adaptation.augment import cotta_augment, noise_like, resized
from shiftplug._adaptation.baselines.gradient_method import GradientMethod, cross_entropy, symmetric_cross_entropy
from shiftplug._adaptation.baselines.options import CoTTAOptions
from shiftplug._core.errors import ShiftplugError, one_line
from shiftplug._models.norm_layers import use_stored_statistics
from shiftplug._models.tasks import SEGMENTATION

View = tuple[float, bool]  # of a segmenter's image: a scale, and whether it is mirrored
_VIEWS: list[View] = list(product((1.0, 0.75, 1.25, 0.5, 1.5, 1.75, 2.0), (False, True)))  # the mildest first
_LARGEST_STRIDE = 32


def scaled_size(size: Sequence[int], scale: float) -> list[int]:
    """Each side stays a multiple of the strides that divided it, which a network with skip connections needs."""
    strides = (math.gcd(side, _LARGEST_STRIDE) for side in size)
    return [max(round(side * scale / stride), 1) * stride for side, stride in zip(size, strides, strict=True)]


@torch.no_grad()
def check_scales(model: nn.Module, blank: Tensor, views: Sequence[View]) -> None:
    """Refuse a `model` that takes only the size of the images `blank`."""
    sizes = {tuple(scaled_size(blank.shape[2:], scale)) for scale, _ in views} - {tuple(blank.shape[2:])}
    try:
        if sizes:
            model(blank.new_zeros(*blank.shape[:2], *min(sizes)))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise ShiftplugError(
            "cotta averages rescaled frames, and the model fails on one; give the option augmentations=2, to average "
            f"only the mirror image ({one_line(error)})"
        ) from error


def averaged_logits(model: nn.Module, images: Tensor, plain: Tensor, views: Sequence[View]) -> Tensor:
    """The logarithm of the mean probabilities, at the resolution of `plain`, the logits of `images` as they are."""
    total = torch.zeros_like(plain, dtype=torch.promote_types(plain.dtype, torch.float32))
    for scale, mirrored in views:
        view = resized(images, scaled_size(images.shape[2:], scale))
        logits = model(view.flip(3)).flip(3) if mirrored else plain if view is images else model(view)
        total += resized(logits.softmax(dim=1, dtype=total.dtype), plain.shape[2:])
    return total.div_(len(views)).clamp_(min=torch.finfo(total.dtype).tiny).log_().to(plain.dtype)


class CoTTA(GradientMethod[CoTTAOptions], seed_globals=False, tasks=("classification", "segmentation")):
    """`self.model` is the student."""

    options_type = CoTTAOptions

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
            self.views = _VIEWS[: self.options.augmentations]
            check_scales(self.model, self.model.blank_images(shape), self.views)
        self.source = copy.deepcopy(self.model).requires_grad_(False)
        self.teacher = copy.deepcopy(self.source)

    def classify(self, images: Tensor) -> Tensor:
        """Only the passes whose output is used are run."""
        confidence = self.source(images).softmax(dim=1).amax(dim=1)
        if self.model.task == SEGMENTATION:
            return self._segment(images, confident=confidence[:, None] > cast(float, self.options.confidence))
        if confidence.mean() >= cast(float, self.options.confidence):
            return self.teacher(images)
        copies = range(self.options.augmentations)
        return torch.stack([self.teacher(cotta_augment(images, self.generator)) for _ in copies]).mean(dim=0)

    def _segment(self, images: Tensor, confident: Tensor) -> Tensor:
        """The teacher's logits where the source model is `confident`, and its mean over the views elsewhere."""
        plain = self.teacher(images)
        if confident.all():
            return plain
        return plain.where(confident, averaged_logits(self.teacher, images, plain, self.views))

    def build_frozen(self) -> nn.Module:
        """The teacher, with no augmentation: that needs the source model too, and for a classifier it is random."""
        return self.teacher

    def step(self, images: Tensor) -> Tensor:
        target = self.classify(images)
        self.descend(self._loss(self.model(images), target))
        with torch.no_grad():
            weights = map(self.trainable, (self.model, self.teacher, self.source))
            for student, teacher, source in zip(*weights, strict=True):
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
