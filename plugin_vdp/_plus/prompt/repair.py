"""Faults that the images alone reveal: impulse noise, a fixed pattern, and interference. Each is found, then undone.

A function that undoes one takes what was found as one row, or as a row for each image.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from plugin_vdp._plus.prompt.denoise import denoise, noise_level
from shiftplug.toolkit import dct, dct_frequencies, inverse_dct

_LEVELS = 32  # of a pixel's value; pure black and pure white each have their own
_MIN_IMPULSES = 0.75  # a level is filled if this fraction of its pixels is unrelated to their neighbours
_MIN_IMPULSES_IF_CLIPPED = 0.25  # at black and white, where a clipped sky or shadow has many sound pixels too
_SEARCHED_SIDE, _SEARCHED_VALUES = 128, 2**16  # the middles of a few images are enough to find impulse noise
_WIENER_BINS, _WIENER_FLOOR = 64, 0.002  # a coefficient under the floor is left alone: the estimate may be wrong there
_MIN_PEAK_RATIO = 8  # times the median power at a frequency; a photograph's own coefficients seldom reach it


def find_impulses(images: Tensor) -> Tensor:
    """For each level, the fraction of its pixels that are impulse noise; and last, a sound pixel's usual residual.

    Expectation maximisation of a mixture: a sound pixel is near its neighbours, and an impulse is independent of them.
    """
    top, left = (max(side - _SEARCHED_SIDE, 0) // 2 for side in images.shape[2:])
    images = images[..., top : top + _SEARCHED_SIDE, left : left + _SEARCHED_SIDE]
    images = images[: max(_SEARCHED_VALUES // images[0].numel(), 2)]
    levels, is_impulse = _levels(images), torch.zeros_like(images)
    members = images.new_zeros(levels.numel(), _LEVELS).scatter_(1, levels.reshape(-1, 1), 1)
    counts, fractions = members.sum(0) + 1, images.new_full((_LEVELS,), 0.2)
    for _ in range(8):
        residuals, is_sound = images - _from_neighbours(images, is_impulse), 1 - is_impulse
        scale = (residuals.abs() * is_sound).sum() / is_sound.sum().clamp(min=1) + 1e-3
        is_impulse = _posterior(residuals, fractions[levels], scale)
        fractions = is_impulse.flatten() @ members / counts
    least = F.pad(torch.full_like(fractions[2:], _MIN_IMPULSES), (1, 1), value=_MIN_IMPULSES_IF_CLIPPED)
    return torch.cat([fractions * (fractions > least), scale[None]])


def fill_impulses(images: Tensor, found: Tensor) -> Tensor:
    prior = found.expand(images.shape[0], -1).gather(1, _levels(images).flatten(1)).view_as(images)
    is_impulse = _posterior(images - _from_neighbours(images, prior), prior, found[..., -1, None, None, None])
    return images + is_impulse * (_from_neighbours(images, is_impulse) - images)


def _levels(images: Tensor) -> Tensor:
    return ((255 * images - 0.5) * ((_LEVELS - 2) / 254) + 1).long().clamp(0, _LEVELS - 1)


def _posterior(residuals: Tensor, prior: Tensor, scale: Tensor) -> Tensor:
    """That a pixel is an impulse, whose residual is uniform. A sound one's is Student's t, whose tails hold edges."""
    spread = 2 + (residuals / scale).square()
    return prior / (prior + (1 - prior) / (scale * spread * spread.sqrt()) + 1e-9)


def _from_neighbours(images: Tensor, is_impulse: Tensor) -> Tensor:
    """The mean of the eight neighbours that are sound. Those beside a pixel count three times those at a corner."""

    def around(values: Tensor) -> Tensor:
        padded = F.pad(values, (1, 1, 1, 1), mode="reflect")
        rows = (padded[..., :-2] + padded[..., 2:]).add_(padded[..., 1:-1], alpha=3)
        return (rows[:, :, :-2] + rows[:, :, 2:]).add_(rows[:, :, 1:-1], alpha=3).sub_(values, alpha=9)

    weights = 1.001 - is_impulse
    return around(weights * images) / around(weights)


def find_pattern(images: Tensor) -> Tensor:
    """The noise in the mean image (1, C, H, W), if there is twice what averaging would leave; or else zeros."""
    mean = images.mean(0, keepdim=True)
    if noise_level(mean).mean() < 2 * noise_level(images[:8]).mean() / len(images) ** 0.5:
        return torch.zeros_like(mean)
    return mean - denoise(mean)


def remove_pattern(images: Tensor, pattern: Tensor) -> Tensor:
    """Take away as much of it as each image has, so that one without it is left alone."""
    amount = (images * pattern).sum((1, 2, 3), keepdim=True) / (pattern.square().sum((1, 2, 3), keepdim=True) + 1e-12)
    return images - amount.clamp(0, 1) * pattern


def find_peaks(images: Tensor) -> Tensor:
    """Wiener's gain for each DCT coefficient (C, H, W), if power far beyond that of its ring is interference."""
    power, (height, width) = dct(images).square().mean(0), images.shape[2:]
    rings = (dct_frequencies(height, width, images.device)[2] * min(height, width)).round().long()
    by_ring = power.flatten(1)[:, rings.flatten().argsort()].split(rings.flatten().bincount().tolist(), dim=1)
    usual = torch.stack([ring.median(1).values if ring.numel() else ring.sum(1) for ring in by_ring], dim=1)[:, rings]
    return ((_MIN_PEAK_RATIO * usual + 1e-12) / (power + 1e-12)).clamp(max=1)


def wiener_gains(clean: Tensor, faulty: Tensor) -> Tensor:
    """The gain for each DCT coefficient (C, H, W) that best turns the `faulty` images back into the `clean` ones."""
    wanted, found = dct(clean), dct(faulty)
    reach = min(clean.shape[2:]) // _WIENER_BINS  # neighbours are pooled, since a few large images are few samples
    shared, power = (
        F.avg_pool2d((each * found).mean(0), 2 * reach + 1, 1, reach, count_include_pad=False) + _WIENER_FLOOR**2
        for each in (wanted, found)
    )
    return shared / power


def scale_spectrum(images: Tensor, gains: Tensor) -> Tensor:
    return inverse_dct(dct(images) * gains)
