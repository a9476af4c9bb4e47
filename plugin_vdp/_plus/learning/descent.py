"""Gradient steps on a prompt's numbers. A step's images may come a few at a time, over several frames."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from plugin_vdp._plus.answers import uncertainty
from plugin_vdp._plus.backbone import Backbone, pooled
from plugin_vdp._plus.learning.alignment import MIN_DEPTH, Alignment
from plugin_vdp._plus.prompt.transform import Adjustment, Prompt
from shiftplug import ShiftplugError

_UNCERTAINTY_WEIGHT = 0.55  # beside alignment
_WEIGHT_DECAY = 0.003  # towards where the steps began
_MAX_GRADIENT = 2  # times the median length, for one image's
_DAMPING = 1.5  # times the usual size of a gradient: most directions have only noise, and would wander without it
_STEP_SCALE = 5.5  # a step's length for each unit of `lr`
_DECAY = 0.7  # of the rate, by the last step
_HISTORY = 256  # images, whose gradients set the scale of each direction


@dataclass(frozen=True)
class Descent:
    start: Prompt
    steps: int  # taken so far
    theta: Tensor
    average: Tensor  # of theta over the second half of the steps, which is less noisy than the last
    statistics: Tensor  # of the latest images
    gradients: Tensor  # a row for each image of the earlier steps
    pending: Tensor  # and for each of the next one so far

    @classmethod
    def at(cls, start: Prompt) -> "Descent":
        none = start.theta.new_empty(0)
        return cls(start, 0, start.theta, start.theta, none, none, none)

    @property
    def prompt(self) -> Prompt:
        return replace(self.start, theta=self.average)

    def with_gradients(
        self,
        images: Tensor,
        step_size: int,
        backbone: Backbone,
        alignment: Alignment,
        uncertainty_of: Callable[[Tensor], Tensor] = uncertainty,
    ) -> "Descent":
        """With the gradients of some of the next step's `step_size` images. The latest ones stand in for the rest."""
        repaired, thetas = self.start.repair(images), self.theta.repeat(len(images), 1).requires_grad_()
        with torch.enable_grad():
            prompted = Adjustment.of(images, thetas, self.start.mean)(repaired)
            logits, statistics = backbone.measure(prompted, alignment.reference, MIN_DEPTH)
            weight = len(images) / step_size if len(self.statistics) else 1
            statistics = pooled(self.statistics, statistics, weight) if weight < 1 else statistics
            distance = alignment.distances(statistics) @ alignment.late
            loss = distance * len(images) / weight + _UNCERTAINTY_WEIGHT * uncertainty_of(logits).sum()
        if loss.requires_grad:  # it does not if the model detaches its input
            loss.backward()
        if thetas.grad is None or not thetas.grad.isfinite().all():
            raise ShiftplugError("vdp-plus: the prompt's gradient is absent or not finite; nothing was learned")
        return replace(self, statistics=statistics.detach(), pending=torch.cat([self.pending, thetas.grad]))

    def stepped(self, lr: float, steps: int, free: Tensor) -> "Descent":
        """After the next of `steps` steps, on the numbers where `free` is 1.

        This is RMSprop with the whole matrix of second moments, since the numbers overlap in what they do.
        """
        lengths = (self.pending * free).norm(dim=1, keepdim=True) + 1e-12
        clipped = self.pending * free * (_MAX_GRADIENT * lengths.median() / lengths).clamp(max=1)
        gradients = torch.cat([self.gradients, clipped])[-_HISTORY:]
        second_moments = (gradients.T @ gradients / len(gradients)).cpu()  # not every accelerator has eigh
        squares, directions = (each.to(gradients.device) for each in torch.linalg.eigh(second_moments))
        sizes = squares.clamp(min=0).sqrt() + _DAMPING * squares.mean().sqrt() + 1e-12
        gradient = clipped.mean(0) + 2 * _WEIGHT_DECAY * (self.theta - self.start.theta)
        step = -_STEP_SCALE * lr * free * (directions @ (gradient @ directions / sizes))
        return replace(self.moved(step, steps), gradients=gradients)

    def moved(self, step: Tensor, steps: int) -> "Descent":
        """After the next of `steps` steps, which grow shorter."""
        theta = self.theta + (1 - _DECAY * self.steps / steps) * step
        average = self.average.lerp(theta, 1 / max(self.steps + 1 - steps // 2, 1))
        return replace(self, steps=self.steps + 1, theta=theta, average=average, pending=theta.new_empty(0))
