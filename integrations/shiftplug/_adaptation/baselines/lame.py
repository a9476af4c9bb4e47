"""LAME (Boudiaf, Mueller, Ben Ayed and Bertinetto, CVPR 2022): similar images of a batch get similar logits."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shiftplug._adaptation.baselines.options import LAMEOptions
from shiftplug._adaptation.method import Method
from shiftplug._core.runtime import without_autocast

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
    """The model never changes, and nothing is kept from one batch to the next."""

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
