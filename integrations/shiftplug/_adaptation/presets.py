"""Which of the field's two sets of defaults suits an image size."""

from typing import Literal


def choose_preset(shape: tuple[int, int, int]) -> Literal["cifar", "imagenet"]:
    """Choose between the field's two sets of defaults by image size.

    Args:
        shape: An image's (C, H, W).

    Returns:
        "cifar" up to a shorter side of 64 pixels, and "imagenet" above.

    Example:
        >>> choose_preset((3, 32, 32)), choose_preset((3, 224, 224))
        ('cifar', 'imagenet')
    """
    return "cifar" if min(shape[1:]) <= 64 else "imagenet"
