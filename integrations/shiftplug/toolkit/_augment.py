"""The papers' augmentations. Each takes a float NCHW batch, and draws from the global generator."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(low, high)


def warp(images: Tensor, degrees: Tensor, zoom: Tensor, shift: Tensor, padding: str) -> Tensor:
    """Rotate and zoom about the centre, then move. `zoom` and `shift` (pixels) have a row (x, y) an image."""
    cos, sin = (degrees * math.pi / 180).cos(), (degrees * math.pi / 180).sin()
    # `affine_grid` wants the inverse map, in units of half a side.
    inverse = torch.stack([cos, -sin, sin, cos], dim=1).view(-1, 2, 2) / zoom[:, :, None]
    half = torch.tensor([images.shape[3], images.shape[2]]) / 2
    theta = torch.cat([inverse * half, -inverse @ shift[:, :, None]], dim=2) / half[:, None]
    precise = images.to(torch.promote_types(images.dtype, torch.float32))  # half floats cannot address pixels
    grid = F.affine_grid(theta.to(precise).expand(len(images), 2, 3), list(images.shape), align_corners=False)
    return F.grid_sample(precise, grid, padding_mode=padding, align_corners=False).to(images.dtype)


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


def jitter_and_move(images: Tensor, padding: str) -> Tensor:
    """The part of CoTTA's augmentation that ROID shares: colour, gamma, and an affine map."""
    from torchvision.transforms import v2  # slow to import

    # Colour operations know grey and RGB. The channels of any other image are each taken as grey.
    x = (images if images.shape[1] == 3 else images.flatten(0, 1)[:, None]).clamp(0, 1)
    x = v2.ColorJitter(brightness=0.4, contrast=0.3, saturation=0.5, hue=0.06)(x)
    x = (x.clamp(1e-8, 1) ** float(uniform(0.7, 1.3))).reshape(images.shape)
    # CoTTA pads by half a side before it moves the image by a sixteenth: an eighth of the side itself.
    shift = uniform(-1 / 8, 1 / 8, 1, 2) * torch.tensor([images.shape[3], images.shape[2]])
    return warp(x, uniform(-15, 15, 1), uniform(0.9, 1.1, 1, 1).expand(1, 2), shift.round(), padding)


def cotta_augment(images: Tensor) -> Tensor:
    """CoTTA's test-time augmentation, with one draw for the whole batch. Takes and gives the [0, 1] scale."""
    from torchvision.transforms import v2  # slow to import

    x = v2.RandomHorizontalFlip()(v2.GaussianBlur(5, sigma=(0.001, 0.5))(jitter_and_move(images, "border")))
    return (x + 0.005 * torch.randn_like(x, dtype=torch.float32).to(x)).clamp(0, 1)
