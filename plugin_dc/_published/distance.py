"""The distance between two gradients of a network."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


def matched_weights(network: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters whose gradients are matched: all but the biases and the norm layers' scales."""
    return {name: weight for name, weight in network.named_parameters() if weight.ndim > 1 and weight.requires_grad}


def layer_distance(a: Tensor, b: Tensor) -> Tensor:
    """d(A, B) = sum_i (1 - A_i . B_i / (|A_i| |B_i|)), with a row i for each output unit."""
    a, b = a.flatten(1), b.flatten(1)
    return (1 - (a * b).sum(dim=1) / (a.norm(dim=1) * b.norm(dim=1) + 1e-6)).sum()


def distance(synthetic: Sequence[Tensor], real: Sequence[Tensor]) -> Tensor:
    """D = sum over layers of d."""
    return torch.stack([layer_distance(a, b) for a, b in zip(synthetic, real, strict=True)]).sum()
