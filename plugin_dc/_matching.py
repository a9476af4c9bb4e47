"""One matching step: the gradient of the distance with respect to the synthetic images."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plugin_dc._distance import distance, matched_weights

# Pixels in one pass; the ConvNet's first activation takes 512 bytes for each. On a CPU that makes 4 MiB, or
# eight CIFAR images, which stay in cache. A GPU wants large passes, and is limited only to bound its memory.
_CPU_PIXELS = 2**13
_GPU_PIXELS = 2**21


def default_chunk(shape: tuple[int, int, int], device: torch.device) -> int:
    """Images in one pass. A rule and not a timing, since the order of a sum must not vary between runs."""
    return max(1, (_CPU_PIXELS if device.type == "cpu" else _GPU_PIXELS) // (shape[1] * shape[2]))


def _summed_loss(network: nn.Module, images: Tensor, label: int) -> Tensor:
    return -F.log_softmax(network(images), dim=1)[:, label].sum()


def real_gradient(network: nn.Module, images: Tensor, label: int, chunk: int) -> Sequence[Tensor]:
    """The weights' gradient of the mean cross-entropy of one class's images, summed over chunks.

    This is exact only because no layer mixes the images of a batch.
    """
    weights = matched_weights(network)
    parts = (torch.autograd.grad(_summed_loss(network, x, label) / len(images), weights) for x in images.split(chunk))
    total = next(parts)
    for part in parts:
        for running, gradient in zip(total, part, strict=True):
            running += gradient
    return total


def image_gradient(network: nn.Module, real: Iterable[Tensor], synthetic: Tensor, chunk: int) -> tuple[Tensor, Tensor]:
    """The distance summed over classes, and its gradient with respect to `synthetic`.

    `real` gives a batch for each class in turn, and `synthetic` is (classes, ipc, C, H, W). A class's distance
    depends on its own images alone, so each graph is freed before the next is built.
    """
    weights = matched_weights(network)
    distances, gradients = [], []
    for label, batch in enumerate(real):
        target = real_gradient(network, batch, label, chunk)
        images = synthetic[label].detach().requires_grad_()
        own = torch.autograd.grad(_summed_loss(network, images, label) / len(images), weights, create_graph=True)
        apart = distance(own, target)
        gradients.append(torch.autograd.grad(apart, images)[0])
        distances.append(apart.detach())
    return torch.stack(distances).sum(), torch.stack(gradients)
