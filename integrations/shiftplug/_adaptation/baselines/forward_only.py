"""The methods that correct the logits with forward passes only, and never change the model: LAME and NEO."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shiftplug._adaptation.baselines.options import LAMEOptions, NEOOptions
from shiftplug._adaptation.method import Method
from shiftplug._core.runtime import without_autocast
from shiftplug._models.features import head_bias

_MAX_STEPS = 100
_TOLERANCE = 1e-6  # of a probability


def affinities(features: Tensor, kind: str, neighbours: int) -> Tensor:
    """(N, N), between features that are scaled to length 1."""
    features = F.normalize(features, dim=1)
    if kind == "linear":
        return features @ features.T
    squares = torch.cdist(features, features, compute_mode="donot_use_mm_for_euclid_dist").square()
    nearest = squares.topk(min(neighbours + (kind == "knn"), len(features)), largest=False)  # each is its own nearest
    if kind == "knn":
        return torch.zeros_like(squares).scatter_(1, nearest.indices[:, 1:], 1.0)
    width = nearest.values[:, -1].sqrt().mean().clamp(min=1e-6)  # it is 0 for one image, or for copies of one
    return (-squares / (2 * width**2)).exp()


def laplacian_adjusted(logits: Tensor, affinity: Tensor) -> Tensor:
    """Iterate the paper's update, z = softmax(log q + W z), until it converges. Gives the logits of z."""
    assignments = logits.softmax(dim=1)
    for _ in range(_MAX_STEPS):
        adjusted = logits.addmm(affinity, assignments)
        before, assignments = assignments, adjusted.softmax(dim=1)
        if (assignments - before).abs().max() < _TOLERANCE:
            break
    return adjusted


class LAME(Method, seed_globals=False):
    """Boudiaf et al., CVPR 2022: similar images of a batch get similar logits. It keeps nothing between batches."""

    def __init__(self, model: nn.Module, *, seed: int = 0, **options: Any) -> None:
        super().__init__(model, seed=seed)
        self.options = LAMEOptions(**options)
        self.model.require_layers("lame")

    def prepare(self, shape: tuple[int, int, int]) -> None:
        self.model.require_single_label("lame")

    def classify(self, images: Tensor) -> Tensor:
        features, logits = self.model.features_and_logits(images)
        exact = torch.promote_types(logits.dtype, torch.float32)
        with without_autocast(images.device):
            affinity = affinities(features.to(exact), self.options.affinity, self.options.neighbours)
            return laplacian_adjusted(logits.to(exact), affinity).to(logits.dtype)

    def build_frozen(self) -> nn.Module:
        """With no adjustment, which needs the other images of a batch."""
        return self.model


class NEO(Method, seed_globals=False):
    """Murphy, Danilowski, Chatterjee and Ghosh, 2025: re-centres the features at the origin.

    The last layer is linear, so taking the mean m from the features takes W m from the logits, and W m is the mean of
    the logits less the layer's bias. Working on the logits also serves models whose features are hidden.
    """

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
        return Centred(self.model, self.centre)


class Centred(nn.Module):
    centre: Tensor

    def __init__(self, model: nn.Module, centre: Tensor) -> None:
        super().__init__()
        self.model = model
        self.register_buffer("centre", centre)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images) - self.centre
