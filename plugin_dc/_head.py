"""The distance between the last layer's real and synthetic gradients, before and after that layer is trained.

Its gradient is features' x error, so the rest of the network needs no second derivative. Weights are
(classes, width), since a product with the long side last is several times quicker.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Total = Callable[[Tensor], Tensor]

_LOGIT_SCALE = 10  # turns the least-squares outputs, which differ by 1 at most, into logits


class RealBatch(NamedTuple):
    """A real batch as the last layer sees it. Every class counts alike, whatever its size.

    Where processes share the batch, the first three fields have only this one's images.
    """

    features: Tensor  # (images, width), in units of `unit`
    classes: Tensor  # (images, classes), one-hot
    shares: Tensor  # (images,), summing to 1
    means: Tensor  # (classes, width)
    unit: Tensor  # the features' root-mean-square distance from their mean, so that no option depends on the network
    total: Total

    @classmethod
    def of(
        cls, features: Tensor, labels: Tensor, counts: Tensor | None = None, total: Total = torch.clone
    ) -> "RealBatch":
        """`counts` are each class's images in all the processes, and `total` sums over those."""
        classes = F.one_hot(labels, -1 if counts is None else len(counts)).to(features)
        within = classes / (classes.sum(0) if counts is None else counts.to(features))
        shares, lengths = within.mean(1), features.norm(dim=1)
        sums = total(torch.cat([(within.T @ features).flatten(), shares @ torch.stack([lengths, lengths**2], dim=1)]))
        means, (length, square) = sums[:-2].view(classes.shape[1], -1), sums[-2:]
        spread = square - means.mean(0).square().sum()
        unit = spread.clamp(min=0).sqrt().clamp(min=1e-2 * length + 1e-8)  # all the images may be alike
        return cls(features / unit, classes, shares, means / unit, unit, total)

    def loss_and_gradient(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The cross-entropy of the last layer `weights` (classes, width), and its gradient."""
        log_p = F.log_softmax(self.features @ weights.T, dim=1)
        gradient = (self.shares[:, None] * (log_p.exp() - self.classes)).T @ self.features
        both = self.total(torch.cat([gradient.flatten(), -self.shares[None] @ (log_p * self.classes).sum(1)]))
        return both[-1], both[:-1].view(weights.shape)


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
        weights = inverse(targets.T @ features)
        real_loss, real_gradient = real.loss_and_gradient(_LOGIT_SCALE * weights)
    g_syn = _ridge_gradient(weights, features, targets, ridge)
    difference = g_syn - _LOGIT_SCALE * real_gradient
    return (difference * inverse(difference)).sum() / 2, real_loss


def ridge_weights(features: Tensor, targets: Tensor, ridge: float) -> Tensor:
    """The last layer (classes, width) that least squares trains, differentiable in `features` and `targets`.

    The gradient goes through one Newton step from the solution. That moves nothing, and is exact at far less cost.
    """
    with torch.no_grad():
        inverse = _inverse_hessian(features.detach(), ridge)
        weights = inverse(targets.T @ features)
    return weights - inverse(_ridge_gradient(weights, features, targets, ridge))


def _ridge_gradient(weights: Tensor, features: Tensor, targets: Tensor, ridge: float) -> Tensor:
    return (features @ weights.T - targets).T @ features + ridge * weights


def _inverse_hessian(features: Tensor, ridge: float) -> Callable[[Tensor], Tensor]:
    """Multiplies rows by (F'F + ridge I)^-1. With fewer images than features, Woodbury's identity solves less."""
    device = features.device if features.is_cuda else torch.device("cpu")  # other accelerators may have no float64
    precise, few = features.to(device).double(), len(features) < features.shape[1]  # the identity subtracts near equals
    gram = precise @ precise.T if few else precise.T @ precise
    gram.diagonal().add_(ridge)
    factor, _ = torch.linalg.cholesky_ex(gram)  # if it fails on NaN, the loop reports that

    def inverse(x: Tensor) -> Tensor:
        y = x.to(device).double()
        y = (y - (precise @ y.T).cholesky_solve(factor).T @ precise) / ridge if few else y.T.cholesky_solve(factor).T
        return y.to(x.dtype).to(x.device)

    return inverse
