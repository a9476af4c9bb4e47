"""RoTTA (Yuan, Xie and Li, CVPR 2023): a mean teacher, trained on a memory that is balanced over the classes."""

import copy
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shiftplug._adaptation.augment import cotta_augment
from shiftplug._adaptation.baselines.gradient_method import GradientMethod, cross_entropy
from shiftplug._adaptation.baselines.options import RoTTAOptions
from shiftplug._core.limits import check_memory
from shiftplug._models.norm_layers import batch_norms, use_stored_statistics
from shiftplug._models.tasks import entropy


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
    """`self.model` is the student."""

    options_type = RoTTAOptions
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
