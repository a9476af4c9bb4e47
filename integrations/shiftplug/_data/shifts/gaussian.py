"""A Gaussian over image statistics, and the ways to cut a group of images in two.

Rows are image statistics in units of `usual_std`. Distances are squared Mahalanobis distances, divided by the number of
features: so their root is a typical feature's difference, in standard deviations between images.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_PRIOR_IMAGES = 3  # the weight of the usual variances, beside a group's own
_UNCORRELATED_IMAGES = 16  # the weight of no correlation: fewer images than features cannot show a covariance
_MIN_STD = 0.3  # so that a flicker in a very steady feature is no shift
_DEGREES_OF_FREEDOM = 8  # of Student's t: photographs have heavy tails
_SAMPLING_MARGIN = 4  # a distance counts beyond this many times what sampling gives on average
MIN_IMAGES = 8  # on each side of a split; a domain with fewer is tiny
_SPLIT_GAP = 3  # standard deviations between two modes. The halves of one Gaussian are 2.7 apart
_SPLIT_ERROR = 20  # sampling adds up to about this much to that, over the square root of the number of images
_SPLIT_ROUNDS = 3  # more find no better cut


class Gaussian(NamedTuple):
    """One, or a stack of them."""

    mean: Tensor  # (..., 1, F)
    whitening: Tensor  # (..., F, F): the inverse of the covariance's Cholesky factor

    @classmethod
    def fit(cls, rows: Tensor) -> "Gaussian":
        count, mean = len(rows), rows.mean(0, keepdim=True)
        centred = rows - mean
        scatter = centred.T @ centred
        variances = (scatter.diagonal() + _PRIOR_IMAGES) / (count - 1 + _PRIOR_IMAGES)
        covariance = scatter / (count - 1 + _UNCORRELATED_IMAGES)
        covariance.diagonal().copy_(variances + _MIN_STD**2)
        root = torch.linalg.cholesky(covariance)
        return cls(mean, torch.linalg.solve_triangular(root.T, torch.eye(len(root), device="cpu"), upper=True))

    def distance(self, rows: Tensor) -> Tensor:
        """Of each of the rows (N, F), in the last dimension."""
        return ((rows - self.mean) @ self.whitening).square().mean(-1)

    def log_likelihood(self, distances: Tensor) -> Tensor:
        """Of rows at these distances, under Student's t, but for a constant."""
        features, scale = self.mean.shape[-1], self.whitening.diagonal(dim1=-2, dim2=-1).log().sum(-1, keepdim=True)
        return scale - (_DEGREES_OF_FREEDOM + features) / 2 * (distances * (features / _DEGREES_OF_FREEDOM)).log1p()


def count_changed(rows: Tensor, whole: Gaussian, threshold: float) -> int:
    """How many of the last rows are over `threshold` from those before, beyond sampling error; or 0.

    `whole` is the Gaussian of all of them. One row alone is never a change.
    """
    total, features = rows.shape
    if total < 3:
        return 0
    counts = torch.arange(1.0, total, device="cpu")
    sampling = 1 / counts + 1 / (total - counts)  # the distance that it gives on average, for each place to cut
    sums = ((rows - rows.mean(0)) @ whole.whitening).flip(0).cumsum(0)[:-1]
    significance = sums.square().mean(1) * sampling
    count = 2 + int(significance[1:].argmax())
    error = float(sampling[count - 1])
    limit = threshold**2 + _SAMPLING_MARGIN * error
    # A change widens `whole`, by at most this much. Most batches end here, without a second fit.
    if float(significance[count - 1]) * error * (1 + features * limit / (total * error)) < limit:
        return 0
    return count if Gaussian.fit(rows[:-count]).distance(rows[-count:].mean(0)) > limit else 0


def smaller_mode(rows: Tensor, whole: Gaussian) -> Tensor | None:
    """A mask of the smaller part, if the rows have two clear modes along some direction."""
    count, least = len(rows), max(MIN_IMAGES, len(rows) // 12)
    if count < 2 * least:
        return None
    centred = rows - rows.mean(0)
    whitened, parts = centred @ whole.whitening, _otsu(centred, least)  # a column for each feature
    for _ in range(_SPLIT_ROUNDS):  # each cut moves to Fisher's discriminant of its two parts
        directions = whole.whitening @ (whitened.T @ parts)
        places = centred @ F.normalize(directions, dim=0)
        (mean, _), (other_mean, _) = _moments(places, parts), _moments(places, 1 - parts)
        parts = (places > (mean + other_mean) / 2).float()
    (mean, variance), (other_mean, other_variance) = _moments(places, parts), _moments(places, 1 - parts)
    gaps = (mean - other_mean) / ((variance + other_variance) / 2 + _MIN_STD**2).sqrt()
    gaps *= parts.sum(0).minimum(count - parts.sum(0)) >= least
    if gaps.max() < _SPLIT_GAP + _SPLIT_ERROR / math.sqrt(count - MIN_IMAGES):
        return None
    part = parts[:, gaps.argmax()].bool()
    return part if 2 * part.sum() < count else ~part


def _otsu(centred: Tensor, least: int) -> Tensor:
    """For each feature, 1 for the rows above Otsu's threshold, with at least `least` on each side."""
    ordered, count = centred.sort(0).values, len(centred)
    below = torch.arange(least, count - least + 1, device="cpu")
    explained = ordered.cumsum(0)[below - 1].square() / (below * (count - below))[:, None]
    return (centred > ordered.gather(0, below[explained.argmax(0)][None] - 1)).float()


def _moments(values: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
    """Each column's mean and variance, where `members` is 1."""
    weights = members / members.sum(0).clamp(min=1)
    mean = (weights * values).sum(0)
    return mean, (weights * (values - mean).square()).sum(0)
