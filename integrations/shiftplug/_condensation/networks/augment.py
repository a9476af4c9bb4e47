"""The condensation papers' augmentations, for normalised images. Each draws from the global generator."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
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


def _translation(count: int, size: Tensor) -> Augmentation:
    most = (size / 8 + 0.5).floor()
    shift = (torch.rand(count, 2) * (2 * most + 1)).floor() - most
    return lambda x: warp(x, torch.zeros(count), torch.ones(count, 2), shift, "zeros")


def _scale(count: int, size: Tensor) -> Augmentation:
    zoom = 1 / uniform(1 / 1.2, 1.2, count, 2)
    return lambda x: warp(x, torch.zeros(count), zoom, torch.zeros(count, 2), "zeros")


def _rotation(count: int, size: Tensor) -> Augmentation:
    degrees = uniform(-15, 15, count)
    return lambda x: warp(x, degrees, torch.ones(count, 2), torch.zeros(count, 2), "zeros")


def _box(start: Tensor, sides: Tensor, size: Tensor) -> Tensor:
    """A mask (N, 1, H, W). `start` and `sides` have a row (x, y) for each image."""
    offsets = (torch.arange(int(size[axis])) - start[:, axis, None] for axis in (0, 1))
    columns, rows = ((offset >= 0) & (offset < sides[:, axis, None]) for axis, offset in enumerate(offsets))
    return rows[:, None, :, None] & columns[:, None, None, :]


def _cutout(count: int, size: Tensor) -> Augmentation:
    """The square's centre is anywhere in the image, so it may hang over the edge."""
    side = (size + 1) // 2
    start = (torch.rand(count, 2) * (size + 1 - side % 2)).floor() - side // 2
    hole = _box(start, side.expand(count, 2), size)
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


def warp_cutmix(images: Tensor, targets: Tensor, *, flip: bool = True) -> tuple[Tensor, Tensor]:
    """Warp each image a little, then paste a box of another into it (CutMix; Yun et al., ICCV 2019).

    The warp turns by up to 7.5 degrees, scales each axis by up to a tenth, and moves by up to a sixteenth of the side.
    The box has any share of the area, less what hangs over the edge. It draws from the global generator.

    Args:
        images: A shuffled batch of normalised images (N, C, H, W). Each gets its box from the one before it.
        targets: Their probabilities (N, classes).
        flip: Whether it also mirrors half the images.

    Returns:
        The images, and targets that are mixed as their areas are.

    Example:
        >>> mixed, targets = warp_cutmix(images[:3], torch.eye(3))
        >>> mixed.shape, targets.sum(1)
        (torch.Size([3, 3, 8, 8]), tensor([1., 1., 1.]))
    """
    count, size = len(images), torch.tensor([images.shape[3], images.shape[2]])
    images = _flip(count, size)(images) if flip else images
    zoom, shift = uniform(-0.1, 0.1, count, 2).exp(), uniform(-1, 1, count, 2) * size / 16
    images = warp(images, uniform(-7.5, 7.5, count), zoom, shift, "zeros")
    sides = (size * torch.rand(count, 1).sqrt()).round()
    box = _box((torch.rand(count, 2) * size).floor() - sides // 2, sides, size).to(images)
    return images.lerp(images.roll(1, 0), box), targets.lerp(targets.roll(1, 0), box.mean((2, 3)))


AUGMENTATIONS = ("none", "crop-scale-rotate", "dsa", "dsa-no-flip", "cutmix", "cutmix-no-flip")


def augment_batch(
    name: str, images: Tensor, targets: Tensor, classes: int, plain: bool = False
) -> tuple[Tensor, Tensor]:
    """One of `AUGMENTATIONS`; if `plain`, only its mirroring. `targets` are labels or probabilities."""
    kind, flip = name.removesuffix("-no-flip"), f"{name}-no-flip" in AUGMENTATIONS
    if plain:
        return _flip(len(images), torch.empty(0))(images) if flip else images, targets
    if kind == "cutmix":
        return warp_cutmix(images, targets if targets.ndim == 2 else F.one_hot(targets, classes).to(images), flip=flip)
    if kind == "dsa":
        return draw_dsa(images.shape[1:], len(images), flip=flip)(images), targets
    return images if kind == "none" else crop_scale_rotate(images), targets
