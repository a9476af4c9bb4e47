"""The discrete cosine transform (DCT), which gives an image as a sum of cosine waves.

The same transform over the channels separates brightness, which comes first, from colour.
"""

import math

import torch
from torch import Tensor

BANDS = 6  # from one half-wave across the image to one a pixel, evenly spaced in log frequency


def dct_matrix(size: int, device: torch.device) -> Tensor:
    """The orthonormal DCT-II: a row for each wave. Unlike the Fourier transform, it sees no edge at the border."""
    index = torch.arange(size, dtype=torch.float32, device=device)
    waves = torch.cos(math.pi / size * index[:, None] * (index + 0.5)) * math.sqrt(2 / size)
    return torch.cat([waves[:1] / math.sqrt(2), waves[1:]])


def mix_channels(matrix: Tensor, images: Tensor) -> Tensor:
    return (matrix @ images.flatten(2)).view_as(images)


def dct(images: Tensor) -> Tensor:
    colour, down, across = (dct_matrix(size, images.device) for size in images.shape[1:])
    return down @ mix_channels(colour, images) @ across.T


def inverse_dct(waves: Tensor) -> Tensor:
    colour, down, across = (dct_matrix(size, waves.device) for size in waves.shape[1:])
    return mix_channels(colour.T, down.T @ waves @ across)


def frequencies(images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each wave's frequency downwards (H, 1), across (W), and in all (H, W). 1 is a half-wave a pixel."""
    down, across = (torch.arange(size, device=images.device) / size for size in images.shape[2:])
    return down[:, None], across, torch.hypot(down[:, None], across)


def interpolation_weights(positions: Tensor, knots: int) -> Tensor:
    """In a new last dimension, the weights that interpolate linearly between `knots` values spread over [0, 1]."""
    distances = positions.clamp(0, 1)[..., None] * (knots - 1) - torch.arange(knots, device=positions.device)
    return (1 - distances.abs()).clamp(min=0)


def bands(images: Tensor) -> Tensor:
    """Each wave's share in each band: (H, W, BANDS). The constant wave is in none."""
    radius = frequencies(images)[2]
    return interpolation_weights(1 + radius.log() / math.log(max(*radius.shape, 2)), BANDS) * (radius > 0)[..., None]


def band_means(power: Tensor, weights: Tensor) -> Tensor:
    """The means of (..., H, W) under each of the weights (H, W, K)."""
    return power.flatten(-2) @ weights.flatten(0, 1) / weights.sum((0, 1)).clamp(min=1e-6)
