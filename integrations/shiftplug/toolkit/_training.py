"""Training on tensors that are already on the device."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _per_channel(values: Sequence[float], images: Tensor) -> Tensor:
    return images.new_tensor(values).view(-1, 1, 1)


def normalize(images: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """From the [0, 1] scale to a network's."""
    return (images - _per_channel(mean, images)) / _per_channel(std, images)


def denormalize(images: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """From a network's scale to the [0, 1] scale, unclipped."""
    return images * _per_channel(std, images) + _per_channel(mean, images)


def train_epoch(
    network: nn.Module,
    optimizer: torch.optim.Optimizer,
    images: Tensor,
    labels: Tensor,
    *,
    batch_size: int = 256,
    augment: Callable[[Tensor], Tensor] | None = None,
) -> None:
    """One pass of cross-entropy training, shuffled with the global generator."""
    network.train()
    for rows in torch.randperm(len(images)).to(images.device).split(batch_size):
        batch = images[rows] if augment is None else augment(images[rows])
        optimizer.zero_grad()
        F.cross_entropy(network(batch), labels[rows]).backward()
        optimizer.step()
