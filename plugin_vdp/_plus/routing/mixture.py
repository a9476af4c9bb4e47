"""The stream as a mixture of domains, whose shares follow the latest images."""

import torch
from torch import Tensor

from plugin_vdp._plus.routing.group import Group

NO_DOMAIN = -1

_PRIOR_IMAGES = 8  # the weight of the earlier shares, in images
_ABSENT_SHARE = 1e-3  # of a domain that has been away, so that a clear image of it is routed there at once
_DEGREES_OF_FREEDOM = 8  # of Student's t: one odd feature should not decide
_TEMPERATURE = 2  # the features overlap, so together they are too sure
_OUTLIER_DEVIATIONS = (7.0, 4.2)  # an outlier has one feature past the first, or two past the second
_ALLOWANCE = 0.4  # more than that, for a domain that fills the stream: an odd image is then most likely its own
_MIN_ALLOWANCE_BATCH = 16  # distinct images; in a smaller batch, an odd one may be the first sign of a shift
# A group below both takes only the images that fit no other group. A share of 0 is exempt: that group filled the stream
# until the light changed.
_PROBATION_IMAGES, _PROBATION_SHARE = 16, 0.3
_EM_ROUNDS = 6  # of expectation maximisation


def assign(groups: list[Group], shares: Tensor, signatures: Tensor, weights: Tensor) -> Tensor:
    """The index of each image's group, or NO_DOMAIN. `weights` are how much each image counts."""
    if not groups:
        return torch.full((len(signatures),), NO_DOMAIN, device=signatures.device)
    mean, variance, sizes = gaussians(groups)
    allowance = _ALLOWANCE * (shares * (sizes >= _PROBATION_IMAGES)) ** 2 * (weights.sum() >= _MIN_ALLOWANCE_BATCH)
    surprise, outside = fit(signatures, mean, variance, outlier_limits(allowance))
    surprise += probation_penalty(sizes, shares)
    likelihood = (surprise / (-2 * _TEMPERATURE)).masked_fill(outside, -1e9)
    strays, present = outside.all(1), shares
    for _ in range(_EM_ROUNDS if len(groups) > 1 else 0):
        members = (likelihood + (present + _ABSENT_SHARE).log()).softmax(1)
        present = updated_shares(shares, (weights * ~strays) @ members, weights.sum())
    return (likelihood + (present + _ABSENT_SHARE).log()).argmax(1).masked_fill(strays, NO_DOMAIN)


def gaussians(groups: list[Group]) -> tuple[Tensor, Tensor, Tensor]:
    """A row for each group: its mean, the variance of a new member about that, and its number of images."""
    mean, variance = torch.stack([group.gaussian for group in groups]).unbind(1)
    sizes = mean.new_tensor([len(group) for group in groups])
    return mean, variance * (1 + 1 / sizes)[:, None], sizes


def outlier_limits(allowance: Tensor) -> Tensor:
    return allowance.new_tensor(_OUTLIER_DEVIATIONS) * (1 + allowance[:, None])


def probation_penalty(sizes: Tensor, shares: Tensor) -> Tensor:
    return 1e3 * ((sizes < _PROBATION_IMAGES) & (shares < _PROBATION_SHARE) & (shares > 0))


def fit(signatures: Tensor, mean: Tensor, variance: Tensor, limits: Tensor) -> tuple[Tensor, Tensor]:
    """For each image and group: how unlikely the image is there, and whether it is too far out to be a member."""
    squares = (signatures[:, None] - mean).square() / variance
    outside = (squares.topk(2).values > limits.square()).any(2)
    distance = (_DEGREES_OF_FREEDOM + 1) * (squares / _DEGREES_OF_FREEDOM).log1p().sum(2)
    return distance + variance.log().sum(1), outside


def updated_shares(shares: Tensor, counts: Tensor, total: Tensor) -> Tensor:
    """After `total` more images, of which each domain had `counts`."""
    return (_PRIOR_IMAGES * shares + counts) / (_PRIOR_IMAGES + total)
