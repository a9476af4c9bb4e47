"""Denoising by shrinkage in a sliding DCT (Yu and Sapiro, 2011), at a noise level that each image itself gives."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from shiftplug.toolkit import cached_constant, dct_matrix

PATCH = 4  # pixels a side; a smaller image cannot be repaired
_MARGIN = PATCH - 1
_THRESHOLD = 2.7  # in standard deviations of the noise, as in the paper: a coefficient of this size is halved
_HALVE_FROM = 64  # a side this long is also denoised at half its size, where noise outlasts the patches
_MEDIAN_IN_STD = 0.6745  # the median magnitude of Gaussian noise
_STRIP_VALUES = 2**15  # of an image at once, so that their 16 coefficients each stay in a CPU's cache
_MAX_STRIPS = 8  # in an exported graph, which holds a copy of the code for each, and on a GPU


def denoise(images: Tensor) -> Tensor:
    colour = dct_matrix(images.shape[1], images.device)
    planes = _at_all_scales((colour @ images.flatten(2)).view_as(images))
    return (colour.T @ planes.flatten(2)).view_as(images)


def noise_level(images: Tensor) -> Tensor:
    """The standard deviation of white noise in each channel (Donoho and Johnstone, 1994): (N, C, 1, 1)."""
    return torch.cat([_median(_coefficient(image, PATCH - 1).abs()) for image in images.split(1)]) / _MEDIAN_IN_STD


def _at_all_scales(planes: Tensor) -> Tensor:
    fine = _shrink(planes)
    if min(planes.shape[2:]) < _HALVE_FROM:
        return fine
    coarse = _at_all_scales(F.avg_pool2d(planes, 2))
    return fine + F.interpolate(coarse - F.avg_pool2d(fine, 2), planes.shape[2:], mode="bilinear")


def _shrink(planes: Tensor) -> Tensor:
    """Each pixel becomes the mean of the shrunk patches that hold it."""
    padded = F.pad(planes, (_MARGIN,) * 4, mode="reflect")
    limits = _fourth_power(_thresholds(padded)).flatten(0, 1)[:, None] + 1e-20
    padded, (analysis, synthesis) = padded.flatten(0, 1)[:, None], _kernels(planes.device)
    strips, rows = [], _strip_rows(planes)
    for top in range(0, planes.shape[2], rows):
        coefficients = F.conv2d(padded[:, :, top : top + rows + 2 * _MARGIN], analysis)
        limit = limits[:, :, top : top + rows + _MARGIN]
        removed = coefficients.div_(_fourth_power(coefficients).add_(limit)).mul_(limit)
        strips.append(F.conv2d(removed, synthesis, groups=PATCH**2).sum(1))
    return planes - torch.cat(strips, dim=1).view_as(planes)


def _strip_rows(planes: Tensor) -> int:
    strips = math.ceil(math.prod(planes.shape[1:]) / _STRIP_VALUES)
    if torch.compiler.is_compiling() or not planes.is_cpu:
        strips = min(strips, _MAX_STRIPS)
    return max(math.ceil(planes.shape[2] / strips), 4 * PATCH)  # in a thinner strip, most work is on the margin


@cached_constant
def _kernels(device: torch.device) -> Tensor:
    """Those that give a patch's 16 DCT coefficients, and those that spread them back, but for the patch's mean."""
    cosines = dct_matrix(PATCH, device)
    analysis = (cosines[:, None, :, None] * cosines[None, :, None, :]).reshape(-1, PATCH, PATCH)
    synthesis = F.pad(analysis[1:].flip(1, 2), (0, 0, 0, 0, 1, 0)) / PATCH**2
    return torch.stack([analysis, synthesis])[..., None].movedim(4, 2)  # channels last: the faster layout, by far


def _thresholds(padded: Tensor) -> Tensor:
    """For each patch. Shot noise and speckle grow with brightness, so a line in it is fitted to the noise."""
    noise, brightness = _coefficient(padded, PATCH - 1).abs(), _coefficient(padded[:, :1], 0)
    std = _median(noise[..., _MARGIN:-_MARGIN, _MARGIN:-_MARGIN]) / _MEDIAN_IN_STD
    centred = brightness - _mean(brightness)
    slope = _mean(centred * noise) / (_mean(centred * centred) * _mean(noise) + 1e-12)
    return _THRESHOLD * std * (1 + slope * centred).clamp(0.2, 3.0)


def _coefficient(planes: Tensor, frequency: int) -> Tensor:
    """Each patch's DCT coefficient at this frequency both ways. A convolution with one kernel is slow and large."""
    scale = math.sqrt((2 if frequency else 1) / PATCH)
    weights = [scale * math.cos(math.pi / PATCH * frequency * (offset + 0.5)) for offset in range(PATCH)]
    for dim in (2, 3):
        shifted = [planes.narrow(dim, offset, planes.shape[dim] - _MARGIN) for offset in range(PATCH)]
        planes = shifted[0] * weights[0]
        for each, weight in zip(shifted[1:], weights[1:], strict=True):
            planes = planes.add(each, alpha=weight)
    return planes


def _median(magnitudes: Tensor) -> Tensor:
    """Of each plane. ONNX has no median, so an export bisects from 0 to twice the mean, to 1e-5 of the mean."""
    if not torch.compiler.is_compiling():
        return magnitudes.flatten(2).median(2).values[..., None, None]
    half = 0.5 - 0.25 / math.prod(magnitudes.shape[2:])  # just under, to find the lower of two middle values
    guess = step = _mean(magnitudes)
    for _ in range(17):
        step = step / 2
        guess = guess + step * torch.sign(half - _mean((magnitudes < guess).float()))
    return guess


def _mean(planes: Tensor) -> Tensor:
    return planes.mean((2, 3), keepdim=True)


def _fourth_power(values: Tensor) -> Tensor:
    square = values * values  # faster than a power, in ONNX Runtime above all
    return square.mul_(square)
