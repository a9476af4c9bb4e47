"""The methods that train a student against a mean teacher: CoTTA and RoTTA. `self.model` is the student."""

import copy
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import product
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shiftplug._adaptation.augment import cotta_augment, noise_like, resized
from shiftplug._adaptation.baselines.gradient_method import GradientMethod, cross_entropy, symmetric_cross_entropy
from shiftplug._adaptation.baselines.options import CoTTAOptions, RoTTAOptions
from shiftplug._core.errors import ShiftplugError, one_line
from shiftplug._core.limits import check_memory
from shiftplug._models.norm_layers import batch_norms, use_stored_statistics
from shiftplug._models.tasks import SEGMENTATION, entropy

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
    """The class of `cotta`, for a method that builds on its weight updates (Wang, Fink, Van Gool and Dai, CVPR 2022).

    Its `model` is the student. It takes `seed` and the `options` of `cotta`, which only `adapt` checks.

    >>> CoTTA(model, augmentations=1)(images).shape
    torch.Size([12, 3])
    """

    def trainable(self, model: nn.Module) -> list[nn.Parameter]:
        """As in the authors' code, which leaves alone the class token and positions of a transformer `model`."""
        return [p for name, p in model.named_parameters() if name.rpartition(".")[2] in ("weight", "bias")]

    def defaults(self, preset: str) -> dict[str, Any]:
        """The authors' settings for `preset`."""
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
        """The teacher's logits for `images`. Only the passes whose output is used are run."""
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
        self.backward(self.loss(self.model(images), target))
        self.apply_gradients()
        return target

    @torch.no_grad()
    def apply_gradients(self) -> None:
        """Step the student, move the teacher towards it, and restore random weights."""
        super().apply_gradients()
        weights = map(self.trainable, (self.model, self.teacher, self.source))
        for student, teacher, source in zip(*weights, strict=True):
            teacher.lerp_(student, 1 - self.options.ema)
            restored = noise_like(student, self.generator, normal=False) < cast(float, self.options.restore)
            student.copy_(source.where(restored, student))

    def loss(self, logits: Tensor, target: Tensor) -> Tensor:
        """Between the student's `logits` and the teacher's `target`."""
        if self.options.symmetric:
            return symmetric_cross_entropy(logits, target).mean()
        if self.model.task == SEGMENTATION:  # the authors train on the teacher's mask, and not on its probabilities
            return F.cross_entropy(logits, SEGMENTATION.predictions(target))
        return cross_entropy(logits, target).mean()


@contextmanager
def robust_batch_norm(model: nn.Module, alpha: float) -> Iterator[None]:
    """In the block, each layer moves its stored statistics toward the batch's, and then normalises by them."""

    def update(layer: Any, inputs: tuple[Tensor, ...]) -> Tensor | None:
        x, shape = inputs[0], (-1, *[1] * (inputs[0].ndim - 2))
        exact, others = x.to(layer.running_mean.dtype), [0, *range(2, x.ndim)]
        own_mean = exact.mean(others)
        own_variance = (exact - own_mean.view(shape)).square().mean(others)  # far quicker than `var_mean` on a CPU
        mean, variance = layer.running_mean.lerp(own_mean, alpha), layer.running_var.lerp(own_variance, alpha)
        layer.running_mean, layer.running_var = mean.detach(), variance.detach()
        if not mean.requires_grad:
            return None
        # A scale of 1 and a shift of 0. They carry the gradient through the statistics, which the layer holds fixed.
        scale = ((layer.running_var + layer.eps) / (variance + layer.eps)).sqrt()
        return torch.addcmul((layer.running_mean - mean * scale).view(shape), exact, scale.view(shape)).to(x.dtype)

    with ExitStack() as hooks:
        for layer in batch_norms(model):
            if layer.running_mean is not None:
                hooks.enter_context(layer.register_forward_pre_hook(update))
        yield


class RoTTA(GradientMethod[RoTTAOptions], seed_globals=False):
    """Yuan, Xie and Li, CVPR 2023: trained on a memory that is balanced over the classes."""

    needs_shuffled_batches = False  # it predicts with stored statistics, and learns from a balanced memory
    images: Tensor  # a place for each image of the memory
    entries: Tensor  # for each place in use: the image's class, its entropy in millionths, and when it arrived
    seen: Tensor  # images

    def defaults(self, preset: str) -> dict[str, Any]:
        return {"optimizer": "adam", "lr": 1e-3}

    def prepare(self, shape: tuple[int, int, int]) -> None:
        super().prepare(shape)
        check_memory((self.options.memory, *shape), "rotta's memory", "lower its option memory, or give a smaller size")
        use_stored_statistics(self.model)
        self.teacher = copy.deepcopy(self.model).requires_grad_(False)
        self.register_buffer("images", torch.zeros(0))
        self.register_buffer("entries", torch.zeros(0, 3, dtype=torch.long))
        self.register_buffer("seen", torch.tensor(0))

    def classify(self, images: Tensor) -> Tensor:
        return self.teacher(images)

    def build_frozen(self) -> nn.Module:
        return self.teacher

    def without_frames(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """`state` with an empty memory, which has `update_every` images to fill before the next step."""
        if "images" not in state:
            return state
        return state | {"images": torch.zeros(0), "entries": state["entries"][:0], "seen": torch.tensor(0)}

    def step(self, images: Tensor) -> Tensor:
        logits = self.teacher(images)
        entries, seen = self.entries.tolist(), int(self.seen)
        if self.images.shape[1:] != images.shape[1:]:  # the first batch, or one of another size
            self.images, entries = images.new_zeros(self.options.memory, *images.shape[1:]), []
        entropies = (1e6 * entropy(logits.float())).nan_to_num(0).long().tolist()
        for image, label, uncertainty in zip(images, logits.argmax(dim=1).tolist(), entropies, strict=True):
            if (place := self._place_for([label, uncertainty, seen], entries)) is not None:
                self.images[place], entries[place : place + 1] = image, [[label, uncertainty, seen]]
            seen += 1
            if seen % self.options.update_every == 0:
                self._learn(self.images[: len(entries)], [seen - arrival for _, _, arrival in entries])
        self.entries, self.seen = self.entries.new_tensor(entries), self.seen.new_tensor(seen)
        return logits

    def _place_for(self, new: list[int], entries: list[list[int]]) -> int | None:
        """Algorithm 1: a free place, or that of the oldest and least certain image of a full class, if it is worse."""
        options, (label, _, now) = self.options, new
        counts = Counter(entry[0] for entry in entries)

        def score(entry: list[int]) -> float:
            age, uncertainty = (now - entry[2]) / options.memory, entry[1] / 1e6 / self.max_entropy
            return options.timeliness / (1 + math.exp(-age)) + options.uncertainty * uncertainty

        if counts[label] >= options.memory / self.classes:
            places = [place for place, entry in enumerate(entries) if entry[0] == label]
        elif len(entries) < options.memory:
            return len(entries)
        else:
            most = max(counts.values())
            places = [place for place, entry in enumerate(entries) if counts[entry[0]] == most]
        worst = max(places, key=lambda place: score(entries[place]))
        return worst if score(entries[worst]) > score(new) else None

    def _learn(self, images: Tensor, ages: list[int]) -> None:
        with robust_batch_norm(self.teacher, self.options.alpha), robust_batch_norm(self.model, self.options.alpha):
            losses = cross_entropy(self.model(cotta_augment(images, self.generator)), self.teacher(images))
        timeliness = losses.new_tensor(ages).div(-self.options.memory).sigmoid()
        self.descend((timeliness * losses).mean())
        with torch.no_grad():
            torch._foreach_lerp_([*self.trainable(self.teacher)], self.weights, 1 - self.options.ema)
