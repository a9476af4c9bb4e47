"""What tells domains apart, from the input alone: its colour, its contrast, and the shape of its spectrum."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from plugin_vdp._plus.spectrum import band_means, bands, dct, frequencies

_MAX_VALUES = 2**21  # values that are looked at in a batch, but never fewer than 16 images
_STANDARD_ERRORS = 4  # standard errors that sampling may add to a distance
_LEAST_SPREAD = 0.08  # so that a camera's near-identical frames do not make every flicker a shift


@dataclass(frozen=True)
class Signature:
    """The mean and variance of each feature over `count` images of one `shape`."""

    shape: Tensor
    count: int
    mean: Tensor
    variance: Tensor

    @classmethod
    def of(cls, images: Tensor) -> "Signature":
        features = _features(images[: max(_MAX_VALUES // images[0].numel(), 16)])
        return cls(torch.tensor(images.shape[1:]), len(features), features.mean(0), features.var(0, correction=0))

    def fits(self, images: Tensor) -> bool:
        return self.shape.tolist() == list(images.shape[1:])

    def distance(self, other: "Signature") -> float:
        """The largest difference in a feature, in deviations between images, less what sampling could explain.

        It is not symmetric: the variance is capped by `other`'s. A batch that straddled a shift is so varied that,
        uncapped, it would match the domains on both sides.
        """
        variance = ((self.variance + other.variance) / 2).minimum(2 * other.variance)
        gaps = (self.mean - other.mean).square() / (variance + _LEAST_SPREAD**2)
        return math.sqrt(max(float(gaps.max()) - _STANDARD_ERRORS**2 * (1 / self.count + 1 / other.count), 0))

    def joined(self, other: "Signature") -> "Signature":
        share = other.count / (self.count + other.count)
        variance = self.variance.lerp(other.variance, share) + share * (1 - share) * (self.mean - other.mean).square()
        return Signature(self.shape, self.count + other.count, self.mean.lerp(other.mean, share), variance)


def _features(images: Tensor) -> Tensor:
    return torch.cat([_tones(images), _spectrum(images)], dim=1)


def _tones(images: Tensor) -> Tensor:
    """Colour; how much is clipped; and how unevenly detail is spread, which parts impulses and edges from grain."""
    means = 3 * images.mean((2, 3))  # on the scale of the logarithms
    detail = (images - images.roll(1, dims=3)).flatten(1)
    measures = [(images <= 0).flatten(1), (images >= 1).flatten(1), detail.abs(), detail.square()]
    black, white, size, power = (measure.float().mean(1, keepdim=True) for measure in measures)
    uneven = ((power + 1e-6) / (size.square() + 1e-6)).log()
    return torch.cat([means, means.diff(dim=1), 2 * black.sqrt(), 2 * white.sqrt(), uneven], dim=1)


def _spectrum(images: Tensor) -> Tensor:
    """Ratios between bands vary much less from image to image than the bands do, so they show smaller shifts."""
    power, (down, across, radius) = dct(images).square(), frequencies(images)
    fine = torch.stack([(radius > 0.4) & (down > 2 * across), (radius > 0.4) & (across > 2 * down), radius > 1], dim=2)
    levels = (band_means(power, torch.cat([bands(images), fine.float()], dim=2)) + 1e-6).log() / 2
    brightness, colour = levels[:, 0], levels[:, 1:, 2::3] - levels[:, :1, 2::3]
    return torch.cat([brightness[:, 2::3], brightness.diff(dim=1), colour.flatten(1)], dim=1)
