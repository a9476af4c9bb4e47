"""NEO (Murphy, Danilowski, Chatterjee and Ghosh, 2025): re-centres the features at the origin.

The last layer is linear, so taking the mean m from the features takes W m from the logits, and W m is the mean of the
logits less the layer's bias. Working on the logits also serves models whose features are hidden.
"""

from typing import Any

import torch
from torch import Tensor, nn

from shiftplug._adaptation.baselines.options import NEOOptions
from shiftplug._adaptation.method import Method
from shiftplug._models.features import head_bias


class NEO(Method, seed_globals=False):
    needs_shuffled_batches = True  # the mean of one scene is its prediction
    bias: Tensor  # the logits of features that are all zero
    centre: Tensor  # W m
    seen: Tensor  # images

    def __init__(self, model: nn.Module, *, seed: int = 0, **options: Any) -> None:
        super().__init__(model, seed=seed)
        self.options = NEOOptions(**options)

    def prepare(self, shape: tuple[int, int, int]) -> None:
        self.model.require_single_label("neo")
        self.register_buffer("bias", head_bias(self.model, self.model.blank_images(shape)))
        self.register_buffer("centre", torch.zeros_like(self.bias))
        self.register_buffer("seen", torch.tensor(0))

    def _centre_with(self, logits: Tensor) -> Tensor:
        """A batch counts toward the mean that it is centred by."""
        rate = self.options.rate or len(logits) / (int(self.seen) + len(logits))
        return self.centre.lerp((logits.to(self.bias).mean(dim=0) - self.bias).nan_to_num(0, 0, 0), rate)

    def classify(self, images: Tensor) -> Tensor:
        logits = self.model(images)
        return logits - self._centre_with(logits)

    def step(self, images: Tensor) -> Tensor:
        logits = self.model(images)
        self.centre, self.seen = self._centre_with(logits), self.seen + len(images)
        return logits - self.centre

    def build_frozen(self) -> nn.Module:
        return _Centred(self.model, self.centre)


class _Centred(nn.Module):
    centre: Tensor

    def __init__(self, model: nn.Module, centre: Tensor) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("centre", centre)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images) - self.centre
