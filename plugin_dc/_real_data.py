"""What every recipe does with the real images before it matches on them."""

from itertools import accumulate

import torch
from torch import Tensor, nn

from shiftplug import ClassImages, ShiftplugError
from shiftplug.toolkit import Whitening, batch_norms, normalize

_NORM_IMAGES = 16  # of each class, from which BatchNorm takes its statistics


def check_classes(data: ClassImages) -> None:
    if len(data) < 2:
        raise ShiftplugError(f"gradient matching needs two classes or more; the data has only {data.classes[0]!r}")


def sample_rows(data: ClassImages, most: int) -> list[Tensor]:
    """For each class, up to `most` different rows of `data.mixed`, drawn with the global generator."""
    starts = accumulate(data.counts[:-1], initial=0)
    return [start + torch.randperm(count)[:most] for start, count in zip(starts, data.counts, strict=True)]


def freeze_norms(network: nn.Module, data: ClassImages, whitening: Whitening | None = None) -> None:
    """Put the network in eval mode. BatchNorm first sees real images: a few synthetic ones cannot give statistics."""
    if batch_norms(network):
        images = torch.cat([data.sample(label, _NORM_IMAGES) for label in range(len(data))])
        images = normalize(images, data.mean, data.std)
        with torch.no_grad():
            network.train()(images if whitening is None else whitening(images))
    network.eval()
