"""The real images in a backbone's features, and the most central of them."""

import warnings
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from shiftplug._condensation.class_images import ClassImages
from shiftplug._core.errors import ShiftplugError, whole_number
from shiftplug._core.random_state import derived_seed
from shiftplug._models.backbones.backbone import Backbone

_K_MEANS_STARTS = 4


def class_features(backbones: Sequence[Backbone], data: ClassImages, label: int) -> list[Tensor]:
    """Each backbone's features of one class, on the CPU. An image is read once, and only a batch is in memory."""
    found: list[list[Tensor]] = [[] for _ in backbones]
    for rows in torch.arange(data.counts[label]).split(min(each.batch_size(data.shape[1:]) for each in backbones)):
        images = data.images(label, rows)
        for each, pieces in zip(backbones, found, strict=True):
            pieces.append(each.embed(images).cpu())
    return [torch.cat(pieces) for pieces in found]


def unit_length(features: Tensor | Sequence[Tensor]) -> Tensor:
    """Rows of length 1. Several backbones' features are put side by side, and each counts the same."""
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([F.normalize(part.detach().cpu().float()) for part in parts], dim=1) / len(parts) ** 0.5


def check_row_count(count: int, points: Tensor) -> None:
    if whole_number("count", count) > len(points):
        raise ShiftplugError(f"cannot take {count} different rows of {len(points)}")


def first_least(distances: Tensor) -> Tensor:
    """The row of the least, as a tensor (1,). Two images are equally far from their mean; rounding must not choose."""
    return (distances <= distances.min() * (1 + 1e-4)).nonzero()[0]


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
    points = unit_length(features)
    check_row_count(count, points)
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
