"""Zooming, shifting and shrinking. They are products with matrices, whose gradient is repeatable on a GPU too."""

import torch
import torch.nn.functional as F
from torch import Tensor

_ZOOM = 0.08
_SHIFT = 0.05  # of a side


def draw_warps(count: int) -> Tensor:
    """A scale and an offset for each image's height and width, (count, 2, 2).

    None mirrors, since a mirror image may be of another class.
    """
    scales = (1 + _ZOOM * (2 * torch.rand(count, 1) - 1)).repeat(1, 2)
    return torch.stack([scales, 2 * _SHIFT * (2 * torch.rand(count, 2) - 1)], dim=2)


def warp(images: Tensor, warps: Tensor) -> Tensor:
    """The pixel at `x`, from -1 to 1, is read from `scale * x + offset`: bicubic, and reflected at the edges."""
    down, across = (_resampling(images.shape[2 + axis], warps[:, axis]).to(images.device) for axis in (0, 1))
    return down @ images @ across.mT


def shrink(images: Tensor, factor: float) -> Tensor:
    """Bicubic, with antialiasing."""
    down, across = (
        F.interpolate(torch.eye(side)[None, None], (side, max(1, round(factor * side))), mode="bicubic", antialias=True)
        for side in images.shape[2:]
    )
    return down[0, 0].T.to(images.device) @ images @ across[0, 0].to(images.device)


def pixel_centres(side: int) -> Tensor:
    return (2 * torch.arange(side) + 1 - side) / side


def _resampling(side: int, warps: Tensor) -> Tensor:
    """For each image, the matrix from a line of its pixels to the warped line: (images, 1, side, side)."""
    places = warps[:, :1] * pixel_centres(side) + warps[:, 1:]
    grid = torch.stack([places, torch.zeros_like(places)], dim=-1)[None]
    lines = torch.eye(side).view(1, side, 1, side)
    return F.grid_sample(lines, grid, "bicubic", "reflection", align_corners=False).permute(2, 0, 3, 1)
