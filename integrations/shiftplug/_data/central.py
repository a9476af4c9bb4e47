"""A few rows that stand for many: those nearest to the centres of their clusters."""

import warnings
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from shiftplug._core.errors import ShiftplugError, whole_number
from shiftplug._core.random_state import derived_seed

_K_MEANS_STARTS = 4


def central_rows(features: Tensor | Sequence[Tensor], count: int, *, seed: int = 0) -> Tensor:
    """The rows nearest to the k-means centres of the features, once each row is scaled to unit length.

    Args:
        features: A row for each image, (N, width); or one such tensor for each of several backbones.
        count: How many centres, and so rows. With 1, the centre is the mean.
        seed: Of the k-means starts.

    Returns:
        `count` different rows, on the CPU. That of the largest cluster comes first.

    Example:
        >>> central_rows(torch.tensor([[1.0, 0.0], [5.0, 5.0], [0.0, 1.0]]), 1)
        tensor([1])
    """
    points = unit_length(features, count)
    if count == 1:
        return first_least((points - points.mean(0)).norm(dim=1))

    from scipy.optimize import linear_sum_assignment  # these are slow to import
    from sklearn.cluster import KMeans
    from sklearn.exceptions import ConvergenceWarning

    precise = points.double().numpy()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # equal images give equal centres
        clusters = KMeans(count, n_init=_K_MEANS_STARTS, random_state=derived_seed(seed)).fit(precise)
    ties = 1e-12 * torch.arange(len(points)).double().numpy()  # a cluster of two gives its first, on any device
    rows = torch.from_numpy(linear_sum_assignment(clusters.transform(precise).T ** 2 + ties)[1])
    sizes = torch.from_numpy(clusters.labels_).long().bincount(minlength=count)
    return rows[sizes.argsort(descending=True, stable=True)]


def unit_length(features: Tensor | Sequence[Tensor], count: int) -> Tensor:
    """Rows of length 1, to take `count` of. Several backbones' features are concatenated, with equal weight."""
    parts = [features] if isinstance(features, Tensor) else features
    if whole_number("count", count) > len(parts[0]):
        raise ShiftplugError(f"cannot take {count} different rows of {len(parts[0])}")
    return torch.cat([F.normalize(part.detach().cpu().float()) for part in parts], dim=1) / len(parts) ** 0.5


def first_least(distances: Tensor) -> Tensor:
    """The row of the least, as a tensor (1,). Two images are equally far from their mean; rounding must not choose."""
    return (distances <= distances.min() * (1 + 1e-4)).nonzero()[0]
