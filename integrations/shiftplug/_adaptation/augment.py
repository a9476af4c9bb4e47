"""Test-time augmentations. Each takes a float NCHW batch, and draws from a CPU generator, or the global one."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shiftplug._core.errors import ShiftplugError, one_line
from shiftplug._core.runtime import without_autocast
from shiftplug._data.transforms import resample, uniform, warp_matrices
from shiftplug._models.tasks.task import Warp


def noise_like(like: Tensor, generator: torch.Generator | None, *, normal: bool) -> Tensor:
    """Float32 noise with the shape and device of `like`: normal, or else uniform from 0 to 1."""
    if like.is_cuda and generator is not None:  # drawing it all on the CPU would take longer than the model
        generator = torch.Generator(like.device).manual_seed(int(torch.randint(2**62, (), generator=generator)))
    noise = torch.empty_like(like, dtype=torch.float32, device=like.device if like.is_cuda else "cpu")
    return (noise.normal_ if normal else noise.uniform_)(generator=generator).to(like.device)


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


# A segmenter's answer, averaged over several scales of the image and their mirror images.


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
