"""Denoising by shrinkage in a sliding DCT (Yu and Sapiro, 2011), at a noise level that each image itself gives."""

import torch
import torch.nn.functional as F
from torch import Tensor

from plugin_vdp._plus.spectrum import dct_matrix, mix_channels

PATCH = 4
THRESHOLD = 2.7  # in deviations of the noise: a coefficient of this size is halved
_HALVE_FROM = 64  # a side this long is also denoised at half its size, where noise outlasts the patches
_CHUNK = 2**16  # values at once, so that their 16 coefficients each stay in a CPU's cache


def denoise(images: Tensor) -> Tensor:
    size = max(_CHUNK // images[0].numel(), 1) if images.is_cpu else len(images)
    return torch.cat([_at_all_scales(chunk) for chunk in images.split(size)])


def noise_level(images: Tensor) -> Tensor:
    """The deviation of white noise in each channel, from the median of its finest wave (Donoho and Johnstone, 1994)."""
    finest = F.conv2d(images.flatten(0, 1)[:, None], _filters(images.device)[-1:])
    return (finest.abs().flatten(1).quantile(0.5, dim=1) / 0.6745).view(*images.shape[:2], 1, 1)


def _at_all_scales(images: Tensor) -> Tensor:
    fine = _shrink(images)
    if min(images.shape[2:]) < _HALVE_FROM:
        return fine
    coarse = _at_all_scales(F.avg_pool2d(images, 2))
    return fine + F.interpolate(coarse - F.avg_pool2d(fine, 2), images.shape[2:], mode="bilinear")


def _filters(device: torch.device) -> Tensor:
    waves = dct_matrix(PATCH, device)
    return torch.kron(waves, waves).view(-1, 1, PATCH, PATCH)


def _shrink(images: Tensor) -> Tensor:
    colour, filters = dct_matrix(images.shape[1], images.device), _filters(images.device)
    planes = mix_channels(colour, images)
    padded = F.pad(planes.flatten(0, 1)[:, None], (PATCH - 1,) * 4, mode="reflect")
    patches = F.conv2d(padded, filters).unflatten(0, images.shape[:2])  # N, C, wave, row, column
    threshold = THRESHOLD * noise_level(planes) * _by_brightness(patches[:, :1, 0], patches[:, :, -1].abs())
    size = patches.square().square_()
    kept = size.div_(size + (threshold[:, :, None] ** 4 + 1e-20))
    kept[:, :, 0] = 1
    averaged = F.conv_transpose2d(kept.mul_(patches).flatten(0, 1), filters / PATCH**2, padding=PATCH - 1)
    return mix_channels(colour.T, averaged.view_as(images))


def _by_brightness(brightness: Tensor, noise: Tensor) -> Tensor:
    """Each patch's noise over its image's, as a line in its brightness: shot noise and speckle grow with it."""
    centred = brightness - brightness.mean((2, 3), keepdim=True)
    spread = centred.square().mean((2, 3), keepdim=True) * noise.mean((2, 3), keepdim=True)
    slope = (centred * noise).mean((2, 3), keepdim=True) / (spread + 1e-12)
    return (1 + slope * centred).clamp(0.2, 3)
