"""The distance between the last layer's real and synthetic gradients, before and after that layer is trained.

Its gradient is features' x error, so the rest of the network needs no second derivative.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_SHARPNESS = 10  # turns the least-squares outputs, which differ by 1 at most, into logits


class RealBatch(NamedTuple):
    """A real batch as the last layer sees it. Every class counts alike, whatever its size."""

    features: Tensor  # (images, width), in units of `unit`
    classes: Tensor  # (images, classes), one-hot
    shares: Tensor  # (images,), summing to 1
    means: Tensor  # (classes, width)
    unit: Tensor  # the features' root-mean-square distance from their mean, so that no option depends on the network

    @classmethod
    def of(cls, features: Tensor, labels: Tensor) -> "RealBatch":
        classes = F.one_hot(labels).to(features)
        within = classes / classes.sum(0)
        shares = within.mean(1)
        unit = (shares @ (features - shares @ features).square().sum(1)).sqrt()
        unit = unit.clamp(min=1e-2 * features.norm(dim=1).mean() + 1e-8)  # all the images may be alike
        return cls(features / unit, classes, shares, within.T @ features / unit, unit)


def weighted_distance(
    synthetic: Tensor, real: RealBatch, untrained: float, trained: float, ridge: float
) -> tuple[Tensor, Tensor]:
    """The weighted sum of the two distances, to descend; and the loss to record, with the real loss for the second."""
    before = untrained_distance(synthetic, real)
    after, real_loss = trained_distance(synthetic, real, ridge)
    return untrained * before + trained * after, untrained * before + trained * real_loss


def untrained_distance(synthetic: Tensor, real: RealBatch) -> Tensor:
    """At zero weights, a class's gradient is a constant times its mean features. `synthetic` is (classes, n, width)."""
    return (synthetic.mean(1) - real.means).square().sum(1).mean()


def trained_distance(synthetic: Tensor, real: RealBatch, ridge: float) -> tuple[Tensor, Tensor]:
    """D = (g_syn - g_real)' H^-1 (g_syn - g_real) / 2, at weights trained on `synthetic`; and their real loss.

    The training is least squares, whose Hessian is H. As in the paper, the weights are constants while the images
    step. In this metric, D's gradient is nevertheless that of the real loss through the whole training.
    """
    classes, each, _ = synthetic.shape
    features = synthetic.flatten(0, 1)
    targets = torch.eye(classes).to(features).repeat_interleave(each, dim=0) - 1 / classes
    with torch.no_grad():
        inverse = _inverse_hessian(features.detach(), ridge)
        weights = inverse(features.T @ targets)
        log_p = F.log_softmax(_SHARPNESS * real.features @ weights, dim=1)
        g_real = real.features.T @ (_SHARPNESS * real.shares[:, None] * (log_p.exp() - real.classes))
    g_syn = features.T @ (features @ weights - targets) + ridge * weights
    difference = g_syn - g_real
    return (difference * inverse(difference)).sum() / 2, -real.shares @ (log_p * real.classes).sum(1)


def _inverse_hessian(features: Tensor, ridge: float) -> Callable[[Tensor], Tensor]:
    """Multiplies by (F'F + ridge I)^-1. With fewer images than features, Woodbury's identity is the smaller solve."""
    device = features.device if features.is_cuda else torch.device("cpu")  # other accelerators may have no float64
    precise, few = features.to(device).double(), len(features) < features.shape[1]  # the identity subtracts near equals
    gram = precise @ precise.T if few else precise.T @ precise
    gram.diagonal().add_(ridge)
    factor, _ = torch.linalg.cholesky_ex(gram)  # if it fails on NaN, the loop reports that

    def inverse(x: Tensor) -> Tensor:
        y = x.to(device).double()
        y = (y - precise.T @ (precise @ y).cholesky_solve(factor)) / ridge if few else y.cholesky_solve(factor)
        return y.to(x.dtype).to(x.device)

    return inverse
