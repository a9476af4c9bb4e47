"""What `dc-fast` does at each place in the loop."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plugin_dc._fast.options import FastOptions
from plugin_dc._features import Features
from plugin_dc._head import weighted_distance
from plugin_dc._loop import cosine_decay
from plugin_dc._real_data import freeze_norms
from shiftplug import ClassImages, Run
from shiftplug.toolkit import normalize, unpack


class FastRecipe:
    """A network's real features are computed once, and serve all its steps."""

    divergence_advice = "lower image_lr"

    def __init__(self, data: ClassImages, fresh: Callable[[], nn.Module], options: FastOptions, run: Run) -> None:
        self.data, self.fresh, self.options, self.run = data, fresh, options, run
        self.features = Features(data, fresh(), run, options.amp)

    def begin(self, progress: float) -> tuple[nn.Module, dict[str, Any]]:
        network = self.fresh().to(self.run.device).requires_grad_(False)
        freeze_norms(network, self.data)
        self.real = self.features.real(network, self.options.real_batch, self._read)
        return network, {}

    def match(self, network: nn.Module, synthetic: Tensor) -> tuple[Tensor, Tensor]:
        options, real, slots = self.options, self.real, synthetic.detach().requires_grad_()
        count = slots.shape[1] * (4 if options.pack else 1)
        features, backward = self.features.synthetic(network, slots, self._unpacked, count)
        distance, loss = weighted_distance(
            features / real.unit, real, options.untrained, options.trained, options.ridge
        )
        gradient = backward(torch.autograd.grad(distance, features)[0])
        smoothness_loss = options.smooth * variation(slots)
        return len(slots) * (loss + smoothness_loss).detach(), gradient + torch.autograd.grad(smoothness_loss, slots)[0]

    def learning_rate(self, progress: float) -> float:
        return cosine_decay(self.options.image_lr, progress)

    def train(self, network: nn.Module, synthetic: Tensor) -> None:
        """Only the last layer is trained, and `match` does that anew at each step."""

    def _read(self, rows: Tensor) -> Tensor:
        return normalize(self.data.mixed(rows)[0], self.data.mean, self.data.std)

    def _unpacked(self, slots: Tensor) -> Tensor:
        # A resize's gradient on a GPU is not repeatable.
        return unpack(slots.cpu()).to(slots.device) if self.options.pack else slots


def variation(images: Tensor) -> Tensor:
    """The mean step between neighbouring pixels, down plus across. Rounded at zero, where a sign would be erratic."""
    steps = (images.diff(dim=axis) for axis in (-2, -1) if images.shape[axis] > 1)
    return sum((F.smooth_l1_loss(step, torch.zeros_like(step), beta=0.02) for step in steps), 0 * images.sum())
