"""Differentiable mirroring, zooming and shifting."""

import torch
import torch.nn.functional as F
from torch import Tensor

_ZOOM = 0.08
_SHIFT = 0.05  # of a side


FLIP = True


def draw_warps(count: int) -> Tensor:
    """A scale and an offset for each image's height and width, (count, 2, 2). A negative scale mirrors."""
    scales = (1 + _ZOOM * (2 * torch.rand(count, 1) - 1)).repeat(1, 2)
    if FLIP:
        scales[:, 1] *= 2 * torch.randint(2, (count,)) - 1
    return torch.stack([scales, 2 * _SHIFT * (2 * torch.rand(count, 2) - 1)], dim=2)


def warp(images: Tensor, warps: Tensor) -> Tensor:
    """Bicubic, and reflected at the edges. Unlike `grid_sample`, matrices have a repeatable gradient on a GPU."""
    down, across = (_resampling(images.shape[2 + axis], warps[:, axis]).to(images.device) for axis in (0, 1))
    return down @ images @ across.mT


def _resampling(side: int, warps: Tensor) -> Tensor:
    """For each image, the matrix from a line of its pixels to the warped line: (images, 1, side, side)."""
    places = warps[:, :1] * (2 * torch.arange(side) + 1 - side) / side + warps[:, 1:]
    grid = torch.stack([places, torch.zeros_like(places)], dim=-1)[None]
    lines = torch.eye(side).view(1, side, 1, side)
    return F.grid_sample(lines, grid, "bicubic", "reflection", align_corners=False).permute(2, 0, 3, 1)
