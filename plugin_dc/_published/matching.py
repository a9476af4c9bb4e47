"""One matching step, a class at a time: the gradient of the distance with respect to the synthetic images."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from shiftplug.toolkit import Backprop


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


class Pair(NamedTuple):
    """A class's real batch, and its synthetic images."""

    label: int
    real: Tensor
    synthetic: Tensor


def image_gradients(network: nn.Module, pairs: Iterable[Pair], backprop: Backprop) -> list[tuple[Tensor, Tensor]]:
    """Each pair's distance, and its gradient with respect to the synthetic images.

    A class's distance depends on its own images alone, so each graph is freed before the next is built.
    """
    weights, found = list(matched_weights(network).values()), []
    for label, real, synthetic in pairs:
        target, _ = backprop.gradients(network, real, torch.full((len(real),), label, device=real.device))
        images = synthetic.detach().requires_grad_()
        with sdpa_kernel(SDPBackend.MATH):  # the fused kernels of attention have no second derivative
            entropy = -F.log_softmax(network(images), dim=1)[:, label].mean()
        own = torch.autograd.grad(entropy, weights, create_graph=True, materialize_grads=True)
        mismatch = distance(own, [gradient for gradient in target if gradient.ndim > 1])
        found.append((mismatch.detach(), torch.autograd.grad(mismatch, images)[0]))
    return found
