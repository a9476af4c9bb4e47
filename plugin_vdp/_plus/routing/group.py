"""A group of images that look alike, as a Gaussian over their signatures, and the tests that it is one group."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from plugin_vdp._plus.routing.signature import usual_deviations

_KEPT_FIRST, _KEPT_LAST = 256, 128  # signatures. The first are not trimmed, so that a slow drift shows against them
MAX_MEMBERS = _KEPT_FIRST + _KEPT_LAST
_PRIOR_IMAGES = 3  # the weight of the usual deviations beside a group's own
_MIN_DEVIATION = 0.08  # so that a flicker in a very steady feature is no shift
_STANDARD_ERRORS = 4  # that sampling may add to a distance
_CHANGE_WINDOWS = (8, 16, 32, 64)  # numbers of latest images that are compared with the earlier ones
_LONGEST_RUN, _RUN_ERROR = 8, 2.4  # images; and the deviations that one alone would need beyond the threshold
_MIN_PART = 6  # images on each side of a split
_SPLIT_GAP = 2.6  # in deviations, which is how far apart the halves of one Gaussian are
_SPLIT_GAP_ERROR = 15  # sampling adds up to about this much, over the square root of the number of images
_SPLIT_FITTED = 11  # images that count for nothing in that: so few can always be parted along some direction
_SPLIT_ROUNDS = 4


@dataclass(frozen=True)
class Group:
    """Distinct images, in the order that they joined."""

    arrivals: Tensor  # each one's place in the stream; negative in a migrated state, whose last feature is a guess
    signatures: Tensor
    images: Tensor  # of the last ones only. It may have no rows, and still gives the shape

    def __len__(self) -> int:
        return len(self.arrivals)

    def __getitem__(self, chosen: Tensor) -> "Group":
        """Those where the mask `chosen` is true."""
        if chosen.all():  # a copy of large frames takes more memory than the model
            return self
        return Group(
            self.arrivals[chosen], self.signatures[chosen], self.images[chosen[len(self) - len(self.images) :]]
        )

    def __add__(self, later: "Group") -> "Group":
        whole = len(later.images) == len(later) and len(self.images)
        images = torch.cat([self.images, later.images]) if whole or not len(later) else later.images
        return Group(torch.cat([self.arrivals, later.arrivals]), torch.cat([self.signatures, later.signatures]), images)

    @property
    def is_full(self) -> bool:
        return len(self) >= MAX_MEMBERS

    def trimmed(self, images: int) -> "Group":
        """With a bounded number of signatures, and at most `images` images."""
        images = min(images, _KEPT_LAST)
        if len(self) <= MAX_MEMBERS and len(self.images) <= images:
            return self
        start = max(len(self) - _KEPT_LAST, _KEPT_FIRST)
        arrivals, signatures = (
            torch.cat([each[:_KEPT_FIRST], each[start:]]) for each in (self.arrivals, self.signatures)
        )
        return Group(arrivals, signatures, self.images[max(len(self.images) - images, 0) :].clone())

    @cached_property
    def gaussian(self) -> Tensor:
        """Two rows: each feature's mean, and its variance."""
        return _gaussian(self.signatures)

    def gap(self, other: "Group") -> float:
        return _gap(self.gaussian, other.gaussian)

    def change(self, new: int, threshold: float) -> Tensor | None:
        """A mask of the latest images, if they are over `threshold` from the earlier ones. `new` have just come."""
        best, count = threshold**2, 0
        known = (
            self.signatures if self.arrivals[0] >= 0 else self.signatures.index_fill(1, self.arrivals.new_tensor(-1), 0)
        )
        for latest in sorted({*_CHANGE_WINDOWS, new}):
            if max(new, _CHANGE_WINDOWS[0]) <= latest < len(self):
                gap = _gap(_gaussian(known[:-latest]), _gaussian(known[-latest:]))
                beyond_sampling = gap**2 - _STANDARD_ERRORS**2 * (1 / latest + 1 / (len(self) - latest))
                if beyond_sampling > best:
                    best, count = beyond_sampling, latest
        if not count:
            return None
        return torch.arange(len(self), device=self.arrivals.device) >= len(self) - count

    def run(self, threshold: float) -> Tensor | None:
        """A mask of the latest few images, if some feature of each is far out on the same side. Fewer must be further.

        Unlike `change`, it can tell after two images, before they have widened the group.
        """
        for latest in range(min(_LONGEST_RUN, len(self) - 1), 1, -1):
            mean, variance = _gaussian(self.signatures[:-latest])
            places = (self.signatures[-latest:] - mean) * (variance * (1 + 1 / (len(self) - latest))).rsqrt()
            if places.amin(0).maximum(-places.amax(0)).max() > threshold + _RUN_ERROR / latest:
                return torch.arange(len(self), device=self.arrivals.device) >= len(self) - latest
        return None

    def split(self) -> Tensor | None:
        """A mask of the smaller part, if the images have two clear modes along some direction."""
        count, least = len(self), max(_MIN_PART, len(self) // 12)
        if count < 2 * least:
            return None
        centred = self.signatures - self.gaussian[0]
        parts = _best_cuts(centred, least)  # a row for each feature, and each is refined on its own
        for _ in range(_SPLIT_ROUNDS):
            (mean, variance), (other_mean, other_variance) = (
                _moments(centred.T, side[:, None]) for side in (parts, ~parts)
            )
            direction = F.normalize((mean - other_mean) / (variance + other_variance + 2 * _MIN_DEVIATION**2))
            places = direction @ centred.T
            parts = places > (direction * (mean + other_mean)).sum(1, keepdim=True) / 2
        (mean, variance), (other_mean, other_variance) = (_moments(places, side) for side in (parts, ~parts))
        gaps = (mean - other_mean) / ((variance + other_variance) / 2 + _MIN_DEVIATION**2).sqrt()
        gaps *= parts.sum(1).minimum((~parts).sum(1)) >= least
        if gaps.max() < _SPLIT_GAP + _SPLIT_GAP_ERROR / math.sqrt(count - _SPLIT_FITTED):
            return None
        part = parts[gaps.argmax()]
        return part if 2 * part.sum() < count else ~part


def _best_cuts(centred: Tensor, least: int) -> Tensor:
    """For each feature, a mask of the images below Otsu's threshold, with at least `least` on each side."""
    ordered, count = centred.sort(0).values, len(centred)
    below = torch.arange(least, count - least + 1, device=centred.device)
    sums = ordered.cpu().cumsum(0).to(centred.device)  # CUDA's is not deterministic
    explained = sums[below - 1].square() / (below * (count - below))[:, None]
    return (centred <= ordered.gather(0, below[explained.argmax(0)][None] - 1)).T


def _moments(values: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance along the last dimension, of the values where `members` is true."""
    weights = members / members.sum(-1, keepdim=True).clamp(min=1)
    mean, square = (torch.einsum("...n,...n->...", each, weights) for each in (values, values.square()))
    return mean, (square - mean.square()).clamp(min=0)


def _gaussian(signatures: Tensor) -> Tensor:
    count, mean = len(signatures), signatures.mean(0)
    prior = _PRIOR_IMAGES * usual_deviations(signatures.shape[1], signatures.device).square()
    variance = ((signatures - mean).square().sum(0) + prior) / (count - 1 + _PRIOR_IMAGES)
    return torch.stack([mean, variance + _MIN_DEVIATION**2])


def _gap(first: Tensor, second: Tensor) -> float:
    """The largest difference in a feature of two Gaussians, in deviations between images.

    The variance is capped by the second's, or a group that holds several domains would match each of them.
    """
    variance = ((first[1] + second[1]) / 2).minimum(2 * second[1])
    return math.sqrt(((first[0] - second[0]).square() / variance).max())
