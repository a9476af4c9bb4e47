"""Fitting a prompt by alignment: first by trying what the images suggest, then by gradient steps."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from plugin_vdp._plus.backbone import Backbone
from plugin_vdp._plus.denoise import PATCH
from plugin_vdp._plus.guard import information
from plugin_vdp._plus.prompt import FAMILIES, Prompt, split, stretching, whitening
from plugin_vdp._plus.repair import find_lost, find_pattern, find_peaks
from shiftplug import ShiftplugError

_MIN_CHANGE = 0.06  # the least change to the images, as a share of their contrast
_TRIAL_INFORMATION, _STEP_INFORMATION = 0.2, 0.1  # its weight beside alignment
_WHITENING_MARGIN = 0.03  # for a smaller gain than this, the steps do better from no whitening
_FEW_CLASSES_GAIN = 0.7  # a few classes are themselves a misalignment, so a repair must cut the distance to this share
_MAX_USABLE_DISTANCE = 0.6  # a distance in the early layers; one class of a repaired domain gives 0.15 to 0.4
_WEIGHT_DECAY = 0.003  # towards where the steps began
_ADAM_EPSILON = 0.02  # most numbers have only noise for a gradient, and a usual epsilon lets them wander.


def _early(depth: float) -> float:
    """The layers where the classes hardly show."""
    return depth <= 0.5


def _late(depth: float) -> float:
    """Early layers also keep the marks of the augmentation in training, which no prompt should imitate."""
    return depth - 0.25


@dataclass(frozen=True)
class AdamState:
    """`torch.optim` would tie it to one parameter, and each domain has its own."""

    steps: int
    theta: Tensor
    first_moment: Tensor
    second_moment: Tensor

    @classmethod
    def at(cls, theta: Tensor) -> "AdamState":
        return cls(0, theta, torch.zeros_like(theta), torch.zeros_like(theta))

    def stepped(self, gradient: Tensor, lr: float) -> "AdamState":
        steps = self.steps + 1
        first, second = self.first_moment.lerp(gradient, 0.3), self.second_moment.lerp(gradient**2, 0.01)
        step = first / (1 - 0.7**steps) / ((second / (1 - 0.99**steps)).sqrt() + _ADAM_EPSILON)
        return AdamState(steps, self.theta - lr * step, first, second)


@dataclass(frozen=True)
class PromptFitter:
    backbone: Backbone
    reference: Tensor  # the statistics of the source data
    without: str | None
    generator: torch.Generator

    def propose(self, images: Tensor, trial: int, *, few_classes: bool = False) -> Prompt:
        """The prompt made of each suggestion that lowers the loss on `trial` images. `few_classes` is more cautious."""
        images = images[: 4 * trial]
        prompt, repaired = Prompt.blank(images), images
        suggestions: dict[str, Callable[[], Prompt]] = {
            "lost": lambda: replace(prompt, lost=find_lost(repaired)),
            "pattern": lambda: replace(prompt, pattern=find_pattern(repaired)),
            "peaks": lambda: replace(prompt, peaks=find_peaks(repaired)),
            "denoise": lambda: replace(prompt, denoise=True),
            "stretch": lambda: replace(prompt, theta=stretching(repaired, prompt.theta)),
            "whiten": lambda: replace(prompt, theta=prompt.theta + whitening(best, prompt.theta)),
        }
        best = images[:trial]
        lowest = self._trial(best, few_classes)
        for part, suggest in suggestions.items():
            if part == self.without or min(images.shape[2:]) < PATCH:
                continue
            tried = suggest()
            prompted = tried(images[:trial])
            if (prompted - best).norm() <= _MIN_CHANGE * (best - best.mean((2, 3), keepdim=True)).norm():
                continue
            loss = self._trial(prompted, few_classes)
            if loss < (_FEW_CLASSES_GAIN * lowest if few_classes else lowest - _WHITENING_MARGIN * (part == "whiten")):
                prompt, best, lowest = tried, prompted, loss
                if not prompt.theta.any():
                    repaired = torch.cat([best, prompt(images[trial:])]) if len(images) > trial else best
                    prompt = replace(prompt, mean=repaired.mean((0, 2, 3), keepdim=True))
        return prompt

    def statistics_unusable(self, images: Tensor) -> bool:
        """Whether the stored statistics are too far off to use. The model then names one class, whatever it sees."""
        return self._trial(images, few_classes=True) > _MAX_USABLE_DISTANCE

    def _trial(self, images: Tensor, few_classes: bool) -> float:
        if few_classes:
            return float(self.backbone.aligned(images, self.reference, _early, own=False)[1])
        logits, distance = self.backbone.aligned(images, self.reference, lambda depth: 1)
        return float(distance - _TRIAL_INFORMATION * information(logits))

    def descend(self, start: Prompt, adam_state: AdamState, images: Tensor, rates: list[float], size: int) -> AdamState:
        """A step at each of the learning `rates`, on `size` of the images."""
        repaired, free = start.repair(images[: size * len(rates)]), torch.ones_like(start.theta)
        for name in FAMILIES.get(self.without or "", ()):
            split(free)[name].zero_()
        for rate in rates:
            theta = adam_state.theta.clone().requires_grad_()
            with torch.enable_grad():
                rows = torch.randperm(len(repaired), generator=self.generator)[:size]
                prompted = start.adjust(repaired[rows], theta)
                logits, distance = self.backbone.aligned(prompted, self.reference, _late)
                loss = distance - _STEP_INFORMATION * information(logits)
            if loss.requires_grad:  # it does not if the model detaches its input
                loss.backward()
            if theta.grad is None or not theta.grad.isfinite().all():
                raise ShiftplugError("vdp-plus: the prompt's gradient is absent or not finite; nothing was learned")
            adam_state = adam_state.stepped(
                free * (theta.grad + 2 * _WEIGHT_DECAY * (adam_state.theta - start.theta)), rate
            )
        return adam_state
