"""A camera's fault as a few operations, each with a strength; and its estimate from frames.

The operations act on whole batches of float CPU images, so that a search can try a hundred of them in a second.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from shiftplug._adaptation.corruptions import formulas
from shiftplug._core.errors import in_words
from shiftplug._data.shifts.dct import dct
from shiftplug._data.shifts.mixture import Gaussian
from shiftplug._data.shifts.statistics import image_statistics, usual_std

JPEG_BLOCK = 16  # its largest, for colour
_MAX_JPEG_ROWS = 65500  # libjpeg's limit
_CLOUDS = 8  # of fog; each image gets a part of one
_STREAK_DEGREES = range(-45, 46, 15)  # a shaken camera's direction changes from frame to frame


class Draws(NamedTuple):
    """What an operation may need beside its strength."""

    generator: Generator
    size: tuple[int, ...]  # of the whole frames, if the images are crops of them
    colours: Tensor | None  # (C, C + 1): an affine map of colours

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device="cpu")

    def below(self, limit: int, count: int) -> list[int]:
        return torch.randint(limit, (count,), generator=self.generator, device="cpu").tolist()


def _convolved(images: Tensor, kernels: Tensor) -> Tensor:
    """With one square kernel (1, 1, K, K), or one for each image."""
    reach, (height, width) = kernels.shape[-1] // 2, images.shape[2:]
    padded = F.pad(images, (reach,) * 4, mode="reflect" if reach < min(height, width) else "replicate")
    product = torch.fft.rfft2(padded) * torch.fft.rfft2(kernels.float(), padded.shape[2:])
    return torch.fft.irfft2(product, padded.shape[2:])[..., -height:, -width:]


def _point(reach: int) -> formulas.Array:
    """An image of one bright pixel, which a filter turns into its kernel."""
    return np.pad(np.ones((1, 1, 1)), ((reach, reach), (reach, reach), (0, 0)))


def _blur(images: Tensor, sigma: float, _: Any = None) -> Tensor:
    kernel = formulas.gaussian(_point(math.ceil(3 * sigma)), sigma)
    return _convolved(images, torch.from_numpy(kernel)[None, None, ..., 0])


def _defocus(images: Tensor, radius: float, _: Draws) -> Tensor:
    disk = torch.from_numpy(formulas.disk(radius, 0.1))
    margin = max(len(disk) // 2 - math.ceil(radius), 0)  # of zeros, which would only cost time
    return _convolved(images, F.pad(disk, (-margin,) * 4)[None, None])


def _streak(degrees: int, images: Tensor, sigma: float, draws: Draws) -> Tensor:
    kernels = _streaks(degrees, sigma)
    return _convolved(images, kernels[draws.below(len(kernels), len(images))])


@functools.lru_cache(maxsize=32)
def _streaks(degrees: int, sigma: float) -> Tensor:
    radius = math.ceil(1.5 * sigma)
    kernels = [formulas.streak(_point(2 * radius), radius, sigma, degrees + turn) for turn in _STREAK_DEGREES]
    return torch.from_numpy(np.stack(kernels))[:, None, ..., 0]


def _pixelate(images: Tensor, level: float, _: Draws) -> Tensor:
    """As `formulas.pixelate`, into blocks of 1 + `level` pixels: each pixel becomes its block's mean."""

    def means(side: int) -> Tensor:
        blocks = ((torch.arange(side, device="cpu") + 0.5) * max(int(side / (1 + level)), 1) / side).long()
        return F.normalize((blocks[:, None] == blocks).float(), p=1)

    return means(images.shape[2]) @ images @ means(images.shape[3])


def _jpeg(images: Tensor, step: float, _: Draws) -> Tensor:
    """`step` scales the standard's table of quantisation, as libjpeg's quality does. One tall picture is faster."""
    quality, height = max(round(50 / step if step > 1 else 100 - 50 * step), 1), images.shape[2]
    padded = F.pad(images, (0, 0, 0, -height % JPEG_BLOCK), mode="replicate").permute(0, 2, 3, 1)
    tall = padded.flatten(0, 1).split(_MAX_JPEG_ROWS // JPEG_BLOCK * JPEG_BLOCK)
    rng = np.random.default_rng(0)  # JPEG draws nothing
    compressed = np.concatenate([formulas.jpeg_compression(each.numpy(), rng, quality) for each in tall])
    return torch.from_numpy(compressed).float().view(padded.shape)[:, :height].permute(0, 3, 1, 2).contiguous()


@functools.lru_cache(maxsize=1)
def _clouds(height: int, width: int) -> Tensor:
    rng = np.random.default_rng(0)
    clouds = [formulas.plasma(height, width, 1.7, rng)[..., 0] for _ in range(_CLOUDS)]
    return torch.from_numpy(np.stack(clouds)).float()


def _fog(images: Tensor, thickness: float, draws: Draws) -> Tensor:
    clouds, (count, _, height, width) = _clouds(*draws.size), images.shape
    places = zip(*(draws.below(limit, count) for limit in clouds.shape), strict=True)
    fog = torch.stack([clouds[cloud].roll((down, across), (0, 1))[:height, :width] for cloud, down, across in places])
    return (images + thickness * fog[:, None]) / (1 + thickness)


def _lift(images: Tensor, rise: float, _: Draws) -> Tensor:
    """As `formulas.brightness`."""
    value = images.amax(1, keepdim=True) + 1e-6
    return (images + 1e-6) / value * (value + rise).clamp(max=1)


def _about(dims: tuple[int, ...], sign: int, images: Tensor, level: float, _: Draws) -> Tensor:
    """Scales the differences from the mean over `dims`."""
    return images.mean(dims, keepdim=True).lerp(images, math.exp(sign * level))


def _gains(logs: tuple[float, ...], images: Tensor, level: float, _: Draws) -> Tensor:
    return images * (level * images.new_tensor(logs)).exp()[:, None, None]


def _recolour(images: Tensor, level: float, draws: Draws) -> Tensor:
    assert draws.colours is not None
    return images.lerp(F.conv2d(images, draws.colours[:, :-1, None, None], draws.colours[:, -1]), level)


def _coarse_noise(images: Tensor, std: float, draws: Draws) -> Tensor:
    noise = _blur(draws.normal(*images.shape), 0.8)
    return images + std * noise / noise.std()


def _impulses(images: Tensor, fraction: float, draws: Draws) -> Tensor:
    draw = torch.rand(images.shape, generator=draws.generator, device="cpu")
    return torch.where(draw < fraction, (draw < fraction / 2).float(), images)


class Operation(NamedTuple):
    words: str
    apply: Callable[[Tensor, float, Draws], Tensor]
    strengths: tuple[float, ...]  # that a search begins with
    kind: str  # a fault has at most one operation of a kind

    def suits(self, channels: int) -> bool:
        """On a grey image, "redder" would only be a wrong name for "brighter"."""
        if self.kind == "compression":
            return channels in (1, 3)
        return channels == 3 or self.kind not in ("saturation", "warmth", "tint")


_p = functools.partial

# In the order in which a camera does them. Saved states hold the words.
OPERATIONS = {
    "fog": Operation("foggy", _fog, (0.6, 2), "haze"),
    "haze": Operation("hazy", lambda x, level, _: (x + level) / (1 + level), (0.3, 1.2), "haze"),
    "blur": Operation("blurred", _blur, (0.6, 1.2, 3), "optics"),
    "defocus": Operation("out of focus", _defocus, (1.5, 4), "optics"),
    "streak": Operation("blurred by motion", _p(_streak, 0), (2, 6), "optics"),
    "upright streak": Operation("blurred by motion", _p(_streak, 90), (2, 6), "optics"),
    "sharpen": Operation("sharpened", lambda x, level, _: x + level * (x - _blur(x, 1)), (1.5,), "optics"),
    "recolour": Operation("different in colour", _recolour, (1,), "colours"),
    "darken": Operation("darker", _p(_gains, (-1,)), (0.5, 1.6), "gain"),
    "brighten": Operation("brighter", _p(_gains, (1,)), (0.4,), "gain"),
    "lift": Operation("washed out", _lift, (0.25,), "curve"),
    "deepen": Operation("darker in the shadows", lambda x, level, _: x ** (1 + level), (1,), "curve"),
    "lighten": Operation("lighter in the shadows", lambda x, level, _: x ** (1 / (1 + level)), (0.7,), "curve"),
    "flatten": Operation("lower in contrast", _p(_about, (2, 3), -1), (0.6, 1.7), "contrast"),
    "harden": Operation("higher in contrast", _p(_about, (2, 3), 1), (0.5,), "contrast"),
    "fade": Operation("paler", _p(_about, (1,), -1), (0.7, 4), "saturation"),
    "saturate": Operation("stronger in colour", _p(_about, (1,), 1), (0.6,), "saturation"),
    "redden": Operation("redder", _p(_gains, (1, 0, -1)), (0.2,), "warmth"),
    "cool": Operation("bluer", _p(_gains, (-1, 0, 1)), (0.2,), "warmth"),
    "green": Operation("greener", _p(_gains, (-0.5, 1, -0.5)), (0.15,), "tint"),
    "purple": Operation("more purple", _p(_gains, (0.5, -1, 0.5)), (0.15,), "tint"),
    "pixelate": Operation("pixelated", _pixelate, (0.2, 0.6, 2), "size"),
    "shot noise": Operation(
        "noisy", lambda x, std, d: x + std * (2 * x).sqrt() * d.normal(*x.shape), (0.03, 0.1), "shot"
    ),
    "noise": Operation("noisy", lambda x, std, d: x + std * d.normal(*x.shape), (0.02, 0.08, 0.2), "noise"),
    "grey noise": Operation("noisy", lambda x, std, d: x + std * d.normal(*x[:, :1].shape), (0.05,), "noise"),
    "coarse noise": Operation("grainy", _coarse_noise, (0.05,), "noise"),
    "impulses": Operation("speckled with impulse noise", _impulses, (0.02, 0.08), "impulses"),
    "jpeg": Operation("compressed as JPEG", _jpeg, (0.5, 1.3, 4), "compression"),
}


@dataclass(frozen=True, eq=False)
class Fault:
    """What a camera has done to clean images. Calling it on some does the same, and `str` says it in words."""

    strengths: Mapping[str, float] = field(default_factory=dict)  # by the names in `OPERATIONS`, the plainest first
    colours: Tensor | None = None  # for "recolour"

    def __call__(self, images: Tensor, generator: Generator, size: tuple[int, ...] | None = None) -> Tensor:
        """`images` are floats on the CPU. They may be crops of frames of `size`."""
        draws = Draws(generator, size or tuple(images.shape[2:]), self.colours)
        for name in (name for name in OPERATIONS if name in self.strengths):
            images = OPERATIONS[name].apply(images, self.strengths[name], draws).clamp(0, 1)
        return (255 * images).round() / 255

    @property
    def kinds(self) -> set[str]:
        return {OPERATIONS[name].kind for name in self.strengths}

    def __str__(self) -> str:
        def words(name: str) -> str:
            if OPERATIONS[name].kind != "gain":
                return OPERATIONS[name].words
            factor = float(f"{math.exp(self.strengths[name]):.2g}")  # two digits, with no exponent
            return f"{factor:g} times {OPERATIONS[name].words}"

        return in_words(list(dict.fromkeys(map(words, self.strengths)))) or "like the clean images"


# Estimates the fault that makes clean images look like some frames, by a greedy search over its operations.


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
        """By the operation that helps most, in place of any other of its kind."""
        tried: list[Strengths] = []
        for name, operation in OPERATIONS.items():
            if name not in strengths and operation.suits(clean.shape[1]):
                others = {key: value for key, value in strengths.items() if OPERATIONS[key].kind != operation.kind}
                tried.append(min((others | {name: each} for each in operation.strengths), key=distance))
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
