"""Test-time augmentations. Each takes a float NCHW batch, and draws from a CPU generator, or the global one."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from shiftplug._core.runtime import without_autocast
from shiftplug._data.transforms import resample, uniform, warp_matrices
from shiftplug._models.tasks import Warp


def noise_like(like: Tensor, generator: torch.Generator | None, *, normal: bool) -> Tensor:
    """Float32 noise with the shape and device of `like`: normal, or else uniform from 0 to 1."""
    if like.is_cuda and generator is not None:  # drawing it all on the CPU would take longer than the model
        generator = torch.Generator(like.device).manual_seed(int(torch.randint(2**62, (), generator=generator)))
    noise = torch.empty_like(like, dtype=torch.float32, device=like.device if like.is_cuda else "cpu")
    return (noise.normal_ if normal else noise.uniform_)(generator=generator).to(like.device)


def resized(maps: Tensor, size: Sequence[int]) -> Tensor:
    return maps if tuple(size) == maps.shape[2:] else F.interpolate(maps, tuple(size), mode="bilinear")


def jitter_and_move(images: Tensor, padding: str, generator: torch.Generator | None) -> tuple[Tensor, Warp]:
    """The part of CoTTA's augmentation that ROID shares: colour, gamma, and an affine map."""
    from torchvision.transforms.v2 import functional  # slow to import; its classes take no generator

    draw = partial(uniform, generator=generator)
    order = torch.randperm(4, generator=generator).tolist()
    jitters = [
        (functional.adjust_brightness, float(draw(0.6, 1.4))),
        (functional.adjust_contrast, float(draw(0.7, 1.3))),
        (functional.adjust_saturation, float(draw(0.5, 1.5))),
        (functional.adjust_hue, float(draw(-0.06, 0.06))),
    ]
    # Colour operations know grey and RGB. The channels of any other image are each taken as grey.
    x = (images if images.shape[1] == 3 else images.flatten(0, 1)[:, None]).clamp(0, 1)
    for adjust, amount in (jitters[index] for index in order):
        x = adjust(x, amount)
    x = (x.clamp(1e-8, 1) ** float(draw(0.7, 1.3))).reshape(images.shape)
    # CoTTA pads by half a side before it moves the image by a sixteenth: an eighth of the side itself.
    shift = draw(-1 / 8, 1 / 8, 1, 2) * torch.tensor([images.shape[3], images.shape[2]])
    with without_autocast(images.device):  # half floats cannot address pixels
        theta = warp_matrices(x, draw(-15, 15, 1), draw(0.9, 1.1, 1, 1).expand(1, 2), shift.round())
        return resample(x, theta, padding), Warp(theta[0])


def cotta_augment(images: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """CoTTA's test-time augmentation: colour, an affine map, blur, a flip and noise, with one draw for the batch.

    Args:
        images: Floats (N, C, H, W) on the [0, 1] scale.
        generator: A CPU generator, such as a method's `self.generator`. Left out, the global one is used.

    Returns:
        Images of the same shape and scale.

    Example:
        >>> cotta_augment(images, torch.Generator().manual_seed(0)).shape
        torch.Size([12, 3, 8, 8])
    """
    return cotta_view(images, generator)[0]


def cotta_view(images: Tensor, generator: torch.Generator | None = None) -> tuple[Tensor, Warp]:
    """`cotta_augment`, with how it moved the pixels: a mask or a box must be moved too, by `Task.warped`.

    Args:
        images: Floats (N, C, H, W) on the [0, 1] scale.
        generator: A CPU generator, such as a method's `self.generator`. Left out, the global one is used.

    Returns:
        The augmented images, and the affine map and flip among their changes.

    Example:
        >>> augmented, warp = cotta_view(images, torch.Generator().manual_seed(0))
        >>> augmented.shape, warp.matrix.shape
        (torch.Size([12, 3, 8, 8]), torch.Size([2, 3]))
    """
    from torchvision.transforms.v2 import functional  # slow to import

    x, warp = jitter_and_move(images, "border", generator)
    with without_autocast(images.device):
        x = functional.gaussian_blur(x, [5, 5], [float(uniform(0.001, 0.5, generator=generator))] * 2)
    if torch.rand((), generator=generator) < 0.5:
        x, warp = x.flip(3), warp.mirrored()
    return (x + 0.005 * noise_like(x, generator, normal=True).to(x)).clamp(0, 1), warp
