"""Image operations that both products' augmentations are made of."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def uniform(low: float, high: float, *shape: int, generator: torch.Generator | None = None) -> Tensor:
    return torch.empty(shape).uniform_(low, high, generator=generator)


def warp(images: Tensor, degrees: Tensor, zoom: Tensor, shift: Tensor, padding: str) -> Tensor:
    """Rotate and zoom about the centre, then move. `zoom` and `shift` (pixels) have a row (x, y) an image."""
    return resample(images, warp_matrices(images, degrees, zoom, shift), padding)


def warp_matrices(images: Tensor, degrees: Tensor, zoom: Tensor, shift: Tensor) -> Tensor:
    cos, sin = (degrees * math.pi / 180).cos(), (degrees * math.pi / 180).sin()
    # `affine_grid` wants the inverse map, in units of half a side.
    inverse = torch.stack([cos, -sin, sin, cos], dim=1).view(-1, 2, 2) / zoom[:, :, None]
    half = torch.tensor([images.shape[3], images.shape[2]]) / 2
    return torch.cat([inverse * half, -inverse @ shift[:, :, None]], dim=2) / half[:, None]


def resample(images: Tensor, theta: Tensor, padding: str) -> Tensor:
    precise = images.to(torch.promote_types(images.dtype, torch.float32))  # half floats cannot address pixels
    grid = F.affine_grid(theta.to(precise).expand(images.shape[0], 2, 3), list(images.shape), align_corners=False)
    if images.requires_grad and not images.is_cpu and padding != "reflection":
        return sample_by_indexing(precise, grid, padding).to(images.dtype)
    return F.grid_sample(precise, grid, padding_mode=padding, align_corners=False).to(images.dtype)


def sample_by_indexing(images: Tensor, grid: Tensor, padding: str) -> Tensor:
    """`grid_sample`, with "zeros" or "border". Its own gradient is not deterministic on CUDA; that of indexing is."""
    sides, margin = grid.new_tensor([images.shape[3], images.shape[2]]), int(padding == "zeros")
    places = (((grid + 1) * sides - 1) / 2 + margin).clamp(min=0).minimum(sides - 1 + 2 * margin)
    pixels = F.pad(images, (margin, margin + 1) * 2).permute(0, 2, 3, 1)
    (x, y), (across, down) = places.long().unbind(3), places.frac().split(1, dim=3)
    rows = torch.arange(len(images), device=images.device)[:, None, None]
    above, below = (pixels[rows, at, x].lerp(pixels[rows, at, x + 1], across) for at in (y, y + 1))
    return above.lerp(below, down).permute(0, 3, 1, 2).contiguous()
