"""Training a network: one epoch, and the condensation paper's schedule."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shiftplug._condensation.class_images import ClassImages
from shiftplug._condensation.moments import normalize
from shiftplug._condensation.networks.architectures import convnet
from shiftplug._condensation.networks.augment import augment_batch
from shiftplug._condensation.networks.backprop import Backprop, trainable
from shiftplug._condensation.provide import Run
from shiftplug._core.cache import TensorCache
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.fingerprints import code_fingerprint
from shiftplug._core.random_state import seeded
from shiftplug._core.runtime import Progress
from shiftplug._models.norm_layers import batch_norms

# How the condensation paper trains a network that it will test: on a small set, or on all the data.
SGD: dict[str, Any] = {"lr": 0.01, "momentum": 0.9, "weight_decay": 5e-4}
BATCH_SIZE = 256
MIN_STEPS = 300  # on all the data: as many as the paper gives a small set
_MIN_EPOCHS = 2  # where the paper has hundreds: each takes minutes on a CPU, for 50,000 images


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


def step_rate_factor(epoch: int, epochs: int) -> float:
    """A tenth of the rate from half-way."""
    return 1 if epoch < (epochs + 1) // 2 else 0.1


def check_trained(network: nn.Module, what: str) -> None:
    if not all(parameter.isfinite().all() for parameter in network.parameters()):
        raise ShiftplugError(f"training {what} diverged, so it has no score")


def steps_on_all(data: ClassImages, epochs: int) -> int:
    return epochs * math.ceil(sum(data.counts) / BATCH_SIZE)


def usual_epochs(data: ClassImages) -> int:
    return max(_MIN_EPOCHS, math.ceil(MIN_STEPS / steps_on_all(data, 1)))


def train_on_all(
    network: nn.Module,
    data: ClassImages,
    epochs: int,
    seeds: tuple[int, ...],
    progress: Progress,
    augment: str = "none",
    run: Run | None = None,
    amp: bool = False,
) -> Tensor:
    """Train on every image, and return how often each turned from right to wrong, in the order of `data.mixed`."""
    count, total, device = sum(data.counts), steps_on_all(data, epochs), next(network.parameters()).device
    optimizer = torch.optim.SGD(network.train().parameters(), **SGD)
    right, forgotten = torch.zeros(count, dtype=torch.bool), torch.zeros(count, dtype=torch.int32)
    state: dict[str, Any] = {"network": network, "sgd": optimizer, "right": right, "forgotten": forgotten}
    done, each = run.restore(**state) if run else 0, total // epochs
    for epoch in range(done // each, epochs):
        optimizer.param_groups[0]["lr"] = SGD["lr"] * step_rate_factor(epoch, epochs)
        with seeded(*seeds, epoch):
            batches = shuffled_batches(network, count, BATCH_SIZE)
        for step, rows in enumerate(batches, start=epoch * each):
            if step < done:
                continue
            images, labels = data.mixed(rows)
            with seeded(*seeds, epoch, step, device=device):
                batch = augment_batch(augment, normalize(images, data.mean, data.std), labels, len(data))
                logits = train_step(network, optimizer, *batch, Backprop(amp=amp))
            now = (logits.argmax(1) == labels).cpu()
            forgotten[rows] += right[rows] & ~now
            right[rows] = now
            if run:
                run.keep(step + 1, **state)
            progress(step + 1, total)
    check_trained(network, "on all the data")
    return forgotten


def cached_convnet(
    data: ClassImages,
    epochs: int,
    seed: int,
    device: torch.device,
    progress: Progress,
    run: Run | None = None,
) -> tuple[nn.Sequential, Tensor]:
    """A ConvNet after `train_on_all`, and what that returned. It is trained once for the same data, epochs and seed."""
    with seeded(seed, 1, 0):
        network = convnet(data.shape, len(data)).to(device)

    def train() -> dict[str, Tensor]:
        forgotten = train_on_all(network, data, epochs, (seed, 1, 0), progress, run=run)
        return network.state_dict() | {"forgotten": forgotten}

    key = [code_fingerprint(), torch.__version__, data.identity, epochs, seed, device.type]
    tensors = TensorCache("networks").get(key, train)
    forgotten = tensors.pop("forgotten")
    network.load_state_dict(tensors)
    return network.eval(), forgotten
