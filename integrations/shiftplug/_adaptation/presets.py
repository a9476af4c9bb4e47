"""Which of the field's two sets of defaults suits an image size."""

from typing import Literal


def choose_preset(shape: tuple[int, int, int]) -> Literal["cifar", "imagenet"]:
    """For images of `shape` (C, H, W): CIFAR's defaults up to a side of 64, and ImageNet's above."""
    return "cifar" if min(shape[1:]) <= 64 else "imagenet"
