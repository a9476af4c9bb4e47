"""Training on tensors that are already on the device."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shiftplug._condensation.networks.backprop import Backprop, trainable
from shiftplug._models.norm_layers import batch_norms


def batch_sizes(network: nn.Module, count: int, batch_size: int) -> list[int]:
    """Of an epoch. BatchNorm cannot train on one image, so that joins the batch before it."""
    sizes = [min(batch_size, count - start) for start in range(0, count, batch_size)]
    if count > batch_size > 1 == sizes[-1] and batch_norms(network):
        sizes[-2:] = [batch_size + 1]
    return sizes


def shuffled_batches(network: nn.Module, count: int, batch_size: int) -> list[Tensor]:
    """The rows of each batch of an epoch."""
    return list(torch.randperm(count).split(batch_sizes(network, count, batch_size)))


def train_step(
    network: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor, labels: Tensor, backprop: Backprop | None
) -> Tensor:
    """One step on the mean cross-entropy. Returns the logits from before it."""
    optimizer.zero_grad()
    if backprop is None:
        logits = network(images)
        F.cross_entropy(logits, labels).backward()
    else:
        gradients, logits = backprop.gradients(network, images, labels)
        for parameter, gradient in zip(trainable(network), gradients, strict=True):
            parameter.grad = gradient
    optimizer.step()
    return logits.detach()


def train_epoch(
    network: nn.Module,
    optimizer: torch.optim.Optimizer,
    images: Tensor,
    labels: Tensor,
    *,
    batch_size: int = 256,
    augment: Callable[[Tensor], Tensor] | None = None,
    backprop: Backprop | None = None,
) -> None:
    """Train for one epoch on the mean cross-entropy, shuffling with the global generator.

    Args:
        network: It is put in training mode, and its weights are changed.
        optimizer: Of its parameters.
        images: Floats (N, C, H, W), on the network's device.
        labels: Class numbers (N,), on that device.
        batch_size: The images in a step.
        augment: Applied to each batch.
        backprop: A `Backprop`, which makes the gradients faster. Left out, plain autograd is used.

    Example:
        >>> network = build_network("mlp", (3, 8, 8), 3)
        >>> optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
        >>> for _ in range(30):
        ...     train_epoch(network, optimizer, images - 0.5, labels)
        >>> network(images - 0.5).argmax(1).equal(labels)
        True
    """
    network.train()
    for rows in shuffled_batches(network, len(images), batch_size):
        batch = images[rows] if augment is None else augment(images[rows])
        train_step(network, optimizer, batch, labels[rows], backprop)
