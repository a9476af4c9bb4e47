"""A segmenter's answer, averaged over several scales of the image and their mirror images."""

import math
from collections.abc import Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shiftplug._core.errors import ShiftplugError, one_line

View = tuple[float, bool]  # a scale, and whether it is mirrored

VIEWS: list[View] = list(product((1.0, 0.75, 1.25, 0.5, 1.5, 1.75, 2.0), (False, True)))  # CoTTA's, the mildest first

_LARGEST_STRIDE = 32


def scaled_size(size: Sequence[int], scale: float) -> list[int]:
    """Each side stays a multiple of the strides that divided it, which a network with skip connections needs."""
    strides = (math.gcd(side, _LARGEST_STRIDE) for side in size)
    return [max(round(side * scale / stride), 1) * stride for side, stride in zip(size, strides, strict=True)]


@torch.no_grad()
def check_scales(model: nn.Module, blank: Tensor, views: Sequence[View]) -> None:
    """Refuse a `model` that takes only the size of the images `blank`."""
    sizes = {tuple(scaled_size(blank.shape[2:], scale)) for scale, _ in views} - {tuple(blank.shape[2:])}
    try:
        if sizes:
            model(blank.new_zeros(*blank.shape[:2], *min(sizes)))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise ShiftplugError(
            "cotta averages rescaled frames, and the model fails on one; give the option augmentations=2, to average "
            f"only the mirror image ({one_line(error)})"
        ) from error


def averaged_logits(model: nn.Module, images: Tensor, plain: Tensor, views: Sequence[View]) -> Tensor:
    """The logarithm of the mean probabilities, at the resolution of `plain`, the logits of `images` as they are."""
    total = torch.zeros_like(plain, dtype=torch.promote_types(plain.dtype, torch.float32))
    for scale, mirrored in views:
        view = _resized(images, scaled_size(images.shape[2:], scale))
        logits = model(view.flip(3)).flip(3) if mirrored else plain if view is images else model(view)
        total += _resized(logits.softmax(dim=1, dtype=total.dtype), plain.shape[2:])
    return total.div_(len(views)).clamp_(min=torch.finfo(total.dtype).tiny).log_().to(plain.dtype)


def _resized(maps: Tensor, size: Sequence[int]) -> Tensor:
    return maps if tuple(size) == maps.shape[2:] else F.interpolate(maps, tuple(size), mode="bilinear")
