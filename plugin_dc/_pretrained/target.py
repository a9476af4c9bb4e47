"""The real images as a linear head on one backbone sees them, in one view."""

import torch
import torch.nn.functional as F
from torch import Tensor

from plugin_dc._head import RealBatch, weighted_distance
from plugin_dc._pretrained.options import PretrainedOptions


class Target:
    """`features` (images, width) are those of real images. Synthetic ones are (classes, ipc, width)."""

    def __init__(self, features: Tensor, labels: Tensor, options: PretrainedOptions) -> None:
        self.options, self.centre = options, F.normalize(features).mean(0)
        self.real = RealBatch.of(self._head_inputs(features), labels.to(features.device))

    def distance(self, synthetic: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and its gradient with respect to `synthetic`."""
        options, synthetic = self.options, synthetic.detach().requires_grad_()
        inputs = self._head_inputs(synthetic) / self.real.unit
        distance, loss = weighted_distance(inputs, self.real, options.untrained, options.trained, options.ridge)
        return loss.detach(), torch.autograd.grad(distance, synthetic)[0]

    def _head_inputs(self, features: Tensor) -> Tensor:
        """Of unit length, as a probe takes them, and centred; with a 1, for the head's bias."""
        return F.pad(F.normalize(features, dim=-1) - self.centre, (0, 1), value=1.0)
