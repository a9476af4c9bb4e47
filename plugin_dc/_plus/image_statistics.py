"""What the real images look like, where that decides which whitening and augmentation would harm them."""

import torch
from torch import Tensor

from shiftplug import ClassImages

_MIN_BLANK_SHARE = 2 / 3  # of the pixels: 0.8 in MNIST, and 0.5 in Fashion-MNIST
_BLANK_SAMPLE = 100  # images
_MIN_FACING_AGREEMENT = 0.1  # see `facing_agreement`
_FACING_SAMPLE = 16  # images of each class


def blank_share(images: Tensor) -> float:
    """The share of the pixels of `images` (N, C, H, W) that have the median colour, as a plain background does."""
    pixels = images.transpose(0, 1).flatten(1)
    return float((pixels == pixels.median(1, keepdim=True).values).all(0).float().mean())


def is_mostly_blank(data: ClassImages) -> bool:
    """Whitening harms thin strokes on a plain background. So does CutMix, which counts an empty box by its area."""
    sample, _ = data.mixed(torch.arange(_BLANK_SAMPLE) * sum(data.counts) // _BLANK_SAMPLE)
    return blank_share(sample.cpu()) > _MIN_BLANK_SHARE


def facing_agreement(images: Tensor) -> float:
    """How alike two of `images` are in what mirroring changes: 0 if they face either way, and 1 if they are equal."""
    changes = (images - images.flip(3)).flatten(1)
    own = changes.square().sum()
    return float((changes.sum(0).square().sum() - own) / (own * (len(images) - 1)).clamp(min=1e-12))


def faces_one_way(data: ClassImages) -> bool:
    """As letters do, and shoes in a catalogue. A set would waste its few images on mirror images that never occur."""
    samples = (
        data.images(label, (torch.arange(_FACING_SAMPLE) * count // _FACING_SAMPLE).unique())
        for label, count in enumerate(data.counts)
    )
    return sum(facing_agreement(images.cpu()) for images in samples) / len(data) > _MIN_FACING_AGREEMENT
