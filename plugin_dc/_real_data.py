"""What every recipe does with the real images before it matches on them."""

from collections.abc import Sequence

import torch
from torch import nn

from shiftplug import ClassImages, ShiftplugError
from shiftplug.toolkit import Whitening, batch_norms, normalize


def check_classes(data: ClassImages) -> None:
    if len(data) < 2:
        raise ShiftplugError(f"gradient matching needs two classes or more; the data has only {data.classes[0]!r}")


def check_packable(data: ClassImages) -> None:
    if min(data.shape[1:]) < 2:
        raise ShiftplugError("pack needs images of 2 x 2 pixels or more")


_NORM_IMAGES = 16  # of each class, from which BatchNorm takes its statistics


def freeze_norms(network: nn.Module, data: ClassImages, whitening: Whitening | None = None) -> None:
    """Put the network in eval mode. BatchNorm first sees real images: a few synthetic ones cannot give statistics."""
    if batch_norms(network):
        images = torch.cat([data.sample(label, _NORM_IMAGES) for label in range(len(data))])
        images = normalize(images, data.mean, data.std)
        with torch.no_grad():
            network.train()(images if whitening is None else whitening(images))
    network.eval()


@torch.no_grad()
def is_blind_to_scale(network: nn.Module, shape: Sequence[int]) -> bool:
    """As instance norm makes it. `network` is on the CPU."""
    probe = torch.randn(2, *shape)
    logits = network.eval()(probe)
    return bool((network(2 * probe) - logits).norm() <= 1e-3 * logits.norm())
