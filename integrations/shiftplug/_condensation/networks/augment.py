"""The condensation papers' augmentations, for normalised images. Each draws from the global generator."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shiftplug._data.transforms import uniform, warp

Augmentation = Callable[[Tensor], Tensor]


def _colour(count: int, size: Tensor) -> Augmentation:
    draws = torch.stack([uniform(-0.5, 0.5, count), uniform(0, 2, count), uniform(0.5, 1.5, count)])

    def apply(x: Tensor) -> Tensor:
        brightness, saturation, contrast = draws.to(x).view(3, count, 1, 1, 1)
        x = x + brightness
        x = x.mean(1, keepdim=True).lerp(x, saturation)
        return x.mean((1, 2, 3), keepdim=True).lerp(x, contrast)

    return apply


def _warp(
    count: int, degrees: Tensor | None = None, zoom: Tensor | None = None, shift: Tensor | None = None
) -> Augmentation:
    degrees = torch.zeros(count) if degrees is None else degrees
    zoom = torch.ones(count, 2) if zoom is None else zoom
    shift = torch.zeros(count, 2) if shift is None else shift
    return lambda x: warp(x, degrees, zoom, shift, "zeros")


def _translation(count: int, size: Tensor) -> Augmentation:
    most = (size / 8 + 0.5).floor()
    return _warp(count, shift=(torch.rand(count, 2) * (2 * most + 1)).floor() - most)


def _scale(count: int, size: Tensor) -> Augmentation:
    return _warp(count, zoom=1 / uniform(1 / 1.2, 1.2, count, 2))


def _rotation(count: int, size: Tensor) -> Augmentation:
    return _warp(count, degrees=uniform(-15, 15, count))


def _cutout(count: int, size: Tensor) -> Augmentation:
    """The square's centre is anywhere in the image, so it may hang over the edge."""
    side = (size + 1) // 2
    start = (torch.rand(count, 2) * (size + 1 - side % 2)).floor() - side // 2
    offsets = (torch.arange(int(size[axis])) - start[:, axis, None] for axis in (0, 1))
    columns, rows = ((offset >= 0) & (offset < length) for offset, length in zip(offsets, side, strict=True))
    hole = rows[:, None, :, None] & columns[:, None, None, :]
    return lambda x: x.masked_fill(hole.to(x.device), 0)


def _flip(count: int, size: Tensor) -> Augmentation:
    flipped = torch.rand(count, 1, 1, 1) < 0.5
    return lambda x: torch.where(flipped.to(x.device), x.flip(3), x)


def draw_dsa(shape: Sequence[int], count: int = 1, *, flip: bool = True) -> Augmentation:
    """Draw one differentiable Siamese augmentation (DSA; Zhao and Bilen, ICML 2021) with the global generator.

    Args:
        shape: An image's (C, H, W).
        count: With 1, it does the same to every image of every batch. Otherwise it takes batches of `count` images, and
            each has parameters of its own.
        flip: Whether it may mirror images.

    Returns:
        A differentiable function from normalised images (N, C, H, W) to others of that shape.

    Example:
        >>> augment = draw_dsa((3, 8, 8))
        >>> augment(images).equal(augment(images))
        True
    """
    kinds = [_colour, _translation, _cutout, _scale, _rotation, *([_flip] if flip else [])]
    return kinds[int(torch.randint(len(kinds), ()))](count, torch.tensor([shape[2], shape[1]]))


def may_flip(classes: Sequence[str]) -> bool:
    """Guess whether a mirrored image keeps its class.

    Args:
        classes: The classes' names.

    Returns:
        False if they are called 0 to 9, as digits are. Otherwise True.

    Example:
        >>> may_flip(["cat", "dog"]), may_flip(["2", "5"])
        (True, False)
    """
    return not set(classes) <= set("0123456789")


def crop_scale_rotate(images: Tensor) -> Tensor:
    """The condensation paper's augmentation for MNIST.

    Each image gets one of: a crop after padding by 4, a scale of 0.8 to 1.2 on each axis, or a rotation by up
    to 45 degrees. What comes into view is the batch's mean.
    """
    count = len(images)
    choice = torch.randint(3, (count, 1))
    shift = torch.randint(-4, 5, (count, 2)).float() * (choice == 0)
    zoom = 1 + uniform(-0.2, 0.2, count, 2) * (choice == 1)
    degrees = uniform(-45, 45, count) * (choice[:, 0] == 2)
    fill = images.mean((0, 2, 3), keepdim=True)
    return warp(images - fill, degrees, zoom, shift, "zeros") + fill
