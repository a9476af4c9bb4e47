"""The loss that our own recipes descend. It needs only features: the inputs of a network's last layer, or head.

So real images need no backward pass, and no layer needs a second derivative. The head's weights are (classes, width),
since a product with the long side last is several times quicker.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

Total = Callable[[Tensor], Tensor]

LOGIT_SCALE = 10.0  # turns the regression's outputs, which differ by 1 at most, into logits


class RealBatch(NamedTuple):
    """The features of a real batch. Every class counts alike, whatever its size.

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

    def cross_entropy(self, weights: Tensor) -> Tensor:
        """Of the head `weights`. It is differentiable in them, also where processes share the batch."""
        fixed = weights.detach()
        log_p = F.log_softmax(self.features @ fixed.T, dim=1)
        gradient = (self.shares[:, None] * (log_p.exp() - self.classes)).T @ self.features
        both = self.total(torch.cat([gradient.flatten(), -self.shares[None] @ (log_p * self.classes).sum(1)]))
        return both[-1] + (weights - fixed).flatten() @ both[:-1]


def head_loss(
    synthetic: Tensor,
    real: RealBatch,
    *,
    untrained: float,
    trained: float,
    ridge: float,
    labels: Tensor | None = None,
    logit_scale: Tensor | float = LOGIT_SCALE,
) -> Tensor:
    """How badly the features `synthetic` (classes, n, width) stand in for `real`.

    Args:
        synthetic: In the network's own units.
        real: From the same network.
        untrained: The weight of the distance between each class's mean features. That is gradient matching on a head of
            zeros, where a class's gradient is a constant times its mean features.
        trained: The weight of the real cross-entropy of the head that ridge regression fits to `synthetic`.
        ridge: That regression's weight decay.
        labels: Probabilities (classes * n, classes). Left out, they are one-hot.
        logit_scale: From the regression's outputs to logits.
    """
    classes, each, _ = synthetic.shape
    synthetic = synthetic / real.unit
    if labels is None:
        labels = torch.eye(classes).to(synthetic).repeat_interleave(each, dim=0)
    weights = ridge_weights(synthetic.flatten(0, 1), labels - 1 / classes, ridge)
    distance = (synthetic.mean(1) - real.means).square().sum(1).mean()
    return untrained * distance + trained * real.cross_entropy(logit_scale * weights)


def ridge_weights(features: Tensor, targets: Tensor, ridge: float) -> Tensor:
    """The head (classes, width) that ridge regression fits, differentiable in `features` and `targets`.

    The gradient goes through one Newton step from the solution. That moves nothing, and is exact at far less cost.
    """
    with torch.no_grad():
        inverse = _inverse_hessian(features.detach(), ridge)
        weights = inverse(targets.T @ features)
    return weights - inverse((features @ weights.T - targets).T @ features + ridge * weights)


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
