"""What every recipe does with the real images before it matches on them."""

import torch
from torch import nn

from shiftplug import ClassImages, ShiftplugError
from shiftplug.toolkit import batch_norms, normalize


def check_classes(data: ClassImages) -> None:
    if len(data) < 2:
        raise ShiftplugError(f"gradient matching needs two classes or more; the data has only {data.classes[0]!r}")


_NORM_IMAGES = 16  # of each class, from which BatchNorm takes its statistics


def freeze_norms(network: nn.Module, data: ClassImages) -> None:
    """Put the network in eval mode. BatchNorm first sees real images: a few synthetic ones cannot give statistics."""
    if batch_norms(network):
        images = torch.cat([data.sample(label, _NORM_IMAGES) for label in range(len(data))])
        with torch.no_grad():
            network.train()(normalize(images, data.mean, data.std))
    network.eval()
