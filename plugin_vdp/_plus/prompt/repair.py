"""Faults that the images alone reveal: lost pixels, a fixed pattern, and interference. Each is found, then undone."""

import torch
import torch.nn.functional as F
from torch import Tensor

from plugin_vdp._plus.prompt.denoise import denoise, noise_level
from plugin_vdp._plus.prompt.spectrum import dct, frequencies, inverse_dct

LEVELS = 32  # of a pixel's value; pure black and pure white each have their own
_MIN_LOST_SHARE = 0.75  # a level is filled if this share of its pixels is unrelated to their neighbours
_MIN_LOST_SHARE_IF_CLIPPED = 0.25
_LOST_SIDE = 128  # of the middle of a larger image, which is enough to find its lost pixels
_MIN_PEAK_RATIO = 8  # a wave is damped above this many times the median power at its frequency


def find_lost(images: Tensor, *, clipped: bool = False) -> Tensor:
    """For each level, the share of its pixels that are lost, and last the usual miss of the others' neighbours.

    Expectation maximisation of a mixture: a sound pixel is near its neighbours, and a lost one is independent of them.
    If the images may be `clipped`, as a street's sky is, fewer of their pure black or white pixels need be lost.
    """
    top, left = (max(side - _LOST_SIDE, 0) // 2 for side in images.shape[2:])
    images = images[..., top : top + _LOST_SIDE, left : left + _LOST_SIDE]
    images = images[: max(2**16 // images[0].numel(), 2)]
    levels, lost = levels_of(images), torch.zeros_like(images)
    members = F.one_hot(levels.flatten(), LEVELS).float()
    shares = images.new_full((LEVELS,), 0.2)
    for _ in range(8):
        guess = _from_neighbours(images, lost)
        miss = ((images - guess).abs() * (1 - lost)).sum() / (1 - lost).sum().clamp(min=1) + 1e-3
        lost = chance_lost(images, guess, shares[levels], miss)
        shares = lost.flatten() @ members / (members.sum(0) + 1)
    at_the_ends = _MIN_LOST_SHARE_IF_CLIPPED if clipped else _MIN_LOST_SHARE
    least = F.pad(torch.full_like(shares[2:], _MIN_LOST_SHARE), (1, 1), value=at_the_ends)
    return torch.cat([shares * (shares > least), miss[None]])


def fill_lost(images: Tensor, found: Tensor) -> Tensor:
    prior = found[levels_of(images)]
    lost = chance_lost(images, _from_neighbours(images, prior), prior, found[-1])
    return images.lerp(_from_neighbours(images, lost), lost)


def levels_of(images: Tensor) -> Tensor:
    return ((255 * images - 0.5) * ((LEVELS - 2) / 254) + 1).long().clamp(0, LEVELS - 1)


def chance_lost(images: Tensor, guess: Tensor, prior: Tensor, miss: Tensor) -> Tensor:
    """A sound pixel's miss is Student's with two degrees, whose tails hold the edges. A lost one's is flat."""
    sound = (1 - prior) / miss * (2 + ((images - guess) / miss).square()).rsqrt() ** 3
    return prior / (prior + sound + 1e-9)


def _from_neighbours(images: Tensor, lost: Tensor) -> Tensor:
    """The mean of the eight neighbours that are not lost. Those beside a pixel count three times those at a corner."""

    def around(values: Tensor) -> Tensor:
        padded = F.pad(values, (1, 1, 1, 1), mode="reflect")
        rows = padded[..., :-2] + 3 * padded[..., 1:-1] + padded[..., 2:]
        return rows[..., :-2, :] + 3 * rows[..., 1:-1, :] + rows[..., 2:, :] - 9 * values

    weights = 1.001 - lost
    return around(weights * images) / around(weights)


def find_pattern(images: Tensor) -> Tensor:
    """The noise in the mean image, if there is more than averaging would leave."""
    mean = images.mean(0, keepdim=True)
    if noise_level(mean).mean() < 2 * noise_level(images[:8]).mean() / len(images) ** 0.5:
        return torch.zeros_like(mean)
    return mean - denoise(mean)


def remove_pattern(images: Tensor, pattern: Tensor) -> Tensor:
    """Takes away as much of it as each image has, so that one without it is left alone."""
    amount = (images * pattern).sum((1, 2, 3), keepdim=True) / (pattern.square().sum((1, 2, 3), keepdim=True) + 1e-12)
    return images - amount.clamp(0, 1) * pattern


def find_peaks(images: Tensor) -> Tensor:
    """Wiener's gain for each wave, if its power beyond what is usual at its frequency is interference."""
    power = dct(images).square().mean(0)
    rings = (frequencies(images)[2] * min(images.shape[2:])).round().long()
    by_ring = power.flatten(1)[:, rings.flatten().argsort()].split(rings.flatten().bincount().tolist(), dim=1)
    usual = torch.stack([ring.median(1).values if ring.numel() else ring.sum(1) for ring in by_ring], dim=1)[:, rings]
    return ((_MIN_PEAK_RATIO * usual + 1e-12) / (power + 1e-12)).clamp(max=1)


def damp_peaks(images: Tensor, gains: Tensor) -> Tensor:
    return inverse_dct(dct(images) * gains)
