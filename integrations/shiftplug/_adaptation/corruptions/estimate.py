"""Estimates the fault that makes clean images look like some frames, by a greedy search over its operations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from shiftplug._adaptation.corruptions.faults import JPEG_BLOCK, OPERATIONS, Fault
from shiftplug._data.shifts.dct import dct
from shiftplug._data.shifts.gaussian import Gaussian
from shiftplug._data.shifts.statistics import image_statistics, usual_std

Strengths = Mapping[str, float]

_SIDE = 64  # of a crop
_CLEAN_CROPS, _FRAME_CROPS = 32, 96
_BINS = 8  # of the spectrum each way, which show where a blur's response has its zeros
_USUAL_SLOPE, _USUAL_FLAT, _USUAL_GROWTH = 0.3, 0.05, 0.2  # standard deviations of the extra features
_PRECISION = 2  # a feature is trusted to this much less than in finding shifts, where a flicker must not count
_BY_CHANCE = 0.15  # of distance, which another choice of subjects can give
_MAX_LEFT = 0.75  # of the distance, after one more operation
_MAX_OPERATIONS = 4
_FINALISTS = 4, 2  # operations whose strengths are refined by the first step, and by all
_STEPS = 1.5, 1.2, 1.08  # factors of a strength


@dataclass(frozen=True)
class Estimate:
    """What `estimate_fault` found.

    Attributes:
        faults: The best first, then those that fit nearly as well. Each is a function of CPU images and a generator,
            and `str` gives it in words. The list is empty if the frames look clean.
        distance: What the best leaves unexplained: the mean square difference of a feature, in its standard deviations.

    Example:
        >>> estimate_fault(images, images).faults
        []
    """

    faults: list[Fault]
    distance: float


def estimate_fault(clean: Tensor, frames: Tensor, seed: int = 0) -> Estimate:
    """Find what to do to clean images, so that they have the image statistics of some frames.

    Args:
        clean: Floats (N, C, H, W) on the CPU, of at least 16 pixels a side.
        frames: Others of that size.
        seed: Of the crops and the noise.

    Returns:
        An `Estimate`.

    Example:
        >>> clean = torch.nn.functional.interpolate(torch.rand(64, 3, 4, 4), 16, mode="bilinear")
        >>> print(estimate_fault(clean, clean + 0.05 * torch.randn_like(clean)).faults[0])
        noisy
    """
    crops, seen = _crops(clean, _CLEAN_CROPS, seed), _crops(frames, _FRAME_CROPS, seed)
    target, colours = Gaussian.fit(_features(seen)), colour_map(clean, frames)
    known: dict[tuple[tuple[str, float], ...], float] = {}

    def distance(strengths: Strengths) -> float:
        if (key := tuple((name, round(value, 4)) for name, value in strengths.items())) not in known:
            images = Fault(strengths, colours)(crops, torch.Generator().manual_seed(seed), frames.shape[2:])
            known[key] = float(target.distance(_features(images).mean(0)))
        return known[key]

    def refined(strengths: Strengths, steps: Sequence[float]) -> Strengths:
        for step, name in product(steps, strengths):
            nearby = ({**strengths, name: strengths[name] * factor} for factor in (step, 1 / step))
            strengths = min([strengths, *nearby], key=distance)
        return strengths

    def extended(strengths: Strengths) -> Strengths:
        """By the operation that helps most."""
        names = [name for name, each in OPERATIONS.items() if name not in strengths and each.suits(clean.shape[1])]
        tried = [min(_with(strengths, name), key=distance) for name in names]
        for count, steps in zip(_FINALISTS, (_STEPS[:1], _STEPS), strict=True):
            tried = [refined(each, steps) for each in sorted(tried, key=distance)[:count]]
        return min(tried, key=distance)

    best: Strengths = {}
    by_chance = _BY_CHANCE + 1 / len(seen)
    while len(best) < _MAX_OPERATIONS and (goal := min(distance(best) - by_chance, _MAX_LEFT * distance(best))) > 0:
        if distance(found := extended(best)) > goal:
            break
        best = found
    if not best:
        return Estimate([], distance(best))
    limit = 2 * distance(best) + _BY_CHANCE / 3  # for a fault that fits nearly as well, and is no less simple
    others = [dict(key) for key in sorted(known, key=known.__getitem__) if 0 < len(key) <= len(best)]
    return Estimate([Fault(each, colours) for each in (best, *others) if distance(each) < limit], distance(best))


def _with(strengths: Strengths, name: str) -> list[Strengths]:
    """With this operation at each of its first strengths, in place of any other of its kind."""
    others = {key: value for key, value in strengths.items() if OPERATIONS[key].kind != OPERATIONS[name].kind}
    return [others | {name: each} for each in OPERATIONS[name].strengths]


def colour_map(clean: Tensor, frames: Tensor) -> Tensor:
    """The affine map that moves colours least, and gives them the frames' mean and covariance (Monge-Kantorovich)."""

    def moments(images: Tensor) -> tuple[Tensor, Tensor]:
        pixels = F.adaptive_avg_pool2d(images, 8).transpose(0, 1).flatten(1)  # so that noise and blur hardly count
        return pixels.mean(1), pixels.cov().reshape(len(pixels), -1) + 1e-5 * torch.eye(len(pixels), device="cpu")

    def power(matrix: Tensor, exponent: float) -> Tensor:
        values, vectors = torch.linalg.eigh(matrix)
        return vectors * values.clamp(min=1e-12) ** exponent @ vectors.T

    (mean, covariance), (new_mean, new_covariance) = moments(clean), moments(frames)
    root, inverse = power(covariance, 0.5), power(covariance, -0.5)
    matrix = inverse @ power(root @ new_covariance @ root, 0.5) @ inverse
    return torch.cat([matrix, (new_mean - matrix @ mean)[:, None]], dim=1)


def _crops(images: Tensor, count: int, seed: int) -> Tensor:
    """`count` of them, or up to that many images if those are small. The same seed gives the same places."""
    height, width = (min(side, _SIDE) for side in images.shape[2:])
    if images.shape[2:] == (height, width):
        return images[-count:]
    draws = torch.rand(_FRAME_CROPS, 2, generator=torch.Generator().manual_seed(seed), device="cpu")[:count]
    room = draws.new_tensor([images.shape[2] - height, images.shape[3] - width])
    places = enumerate(((draws * (room // JPEG_BLOCK + 1)).long() * JPEG_BLOCK).tolist())
    return torch.stack([images[row % len(images), :, y : y + height, x : x + width] for row, (y, x) in places])


def _features(images: Tensor) -> Tensor:
    """The image statistics; a finer spectrum; how many rows and columns repeat; and how noise grows with brightness."""
    statistics, grey = image_statistics(images), images.mean(1)
    levels = (F.adaptive_avg_pool2d(dct(grey[:, None]).square(), _BINS)[:, 0] + 1e-6).log() / 2
    lines = levels[:, 0], levels[..., 0], levels.diagonal(0, 1, 2)  # across, down and diagonal
    slopes = [line[:, 1:].diff(dim=1) / _USUAL_SLOPE for line in lines]
    edges = grey.diff(dim=1).abs().mean(2), grey.diff(dim=2).abs().mean(1)  # between rows, and between columns
    flat = [(each < each.mean(1, keepdim=True) / 10).float().mean(1, keepdim=True) / _USUAL_FLAT for each in edges]
    detail, tone = images.diff(dim=2).diff(dim=3).abs().mean(1).flatten(1), grey[:, 1:, 1:].flatten(1)
    growth = F.cosine_similarity(tone - tone.mean(1, keepdim=True), detail)[:, None] / _USUAL_GROWTH
    usual = usual_std(statistics.shape[1], images.device)
    return _PRECISION * torch.cat([statistics / usual, *slopes, *flat, growth], dim=1)
