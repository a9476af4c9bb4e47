"""A linear correction of a classifier's logits, fitted to a few labels."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

# The inverse of the penalty, for each unit of error. Logits are few numbers, so a fit to them is soon wrong everywhere.
STRENGTH, STRENGTH_ON_LOGITS = 200, 15
# Up to this error, with this many frames more, a correction breaks as many predictions as it mends.
_USUAL_ERROR, _CHANCE_ERRORS = 0.05, 1.6
_BIAS = 0.05  # the square of a constant feature. More would suppress the classes that have no label
_WRONG_LABELS = 0.05  # the fraction that is expected
_MAX_TEMPERATURE = 2  # on a mix of conditions, a higher one throws away what the model knows of the mild ones
_STEPS, _MOMENTUM = 40, 0.85


@dataclass(frozen=True)
class Head:
    """Its weights are a combination of the labelled frames' features, so it works from the products with those."""

    temperature: Tensor
    coefficients: Tensor  # (labelled rows, classes)
    has_label: Tensor  # for each class, 1 or 0

    def __call__(self, products: Tensor, logits: Tensor) -> Tensor:
        """The labels say nothing of a class that they lack, so a prediction of one stands if it is still confident."""
        prior = logits.float() / self.temperature.to(products)
        p = prior.softmax(1)
        stands = (p * (1 - self.has_label.to(p))).amax(1, keepdim=True) > 0.5
        return torch.where(stands, prior, prior + (products + _BIAS) @ self.coefficients.to(products))

    @classmethod
    def fit(cls, products: Tensor, logits: Tensor, labels: Tensor, strength: float) -> "Head":
        """Logistic regression from the model's own logits, with a penalty that falls as their error rises.

        Each of the `labels` may have several rows: views of its frame, the frame itself first.
        """
        views = len(logits) // len(labels)
        temperature = best_temperature(logits[::views], labels, capped=strength > 0)
        targets = F.one_hot(labels, logits.shape[1]).float()
        if not (strength := strength * excess_error(logits[::views], labels) / views**0.5):
            return cls(temperature, torch.zeros_like(logits), targets.amax(0))
        kernel, prior = strength * (products + _BIAS), logits / temperature
        targets = targets.repeat_interleave(views, 0)

        # Newton's method with a fixed bound on the curvature (Böhning, 1992), and Nesterov's momentum.
        inverse = torch.linalg.inv(kernel / 2 + torch.eye(len(kernel), device="cpu"))
        found = ahead = torch.zeros_like(logits)
        for step in range(_STEPS):
            p = (prior + kernel @ ahead).softmax(1)
            own = (p * targets).sum(1, keepdim=True)
            is_right = (1 - _WRONG_LABELS) * own / likelihood(own, p.shape[1])  # the chance of each label
            found, before = ahead + inverse @ (is_right * (targets - p) - ahead), found
            ahead = found + min(step / (step + 3), _MOMENTUM) * (found - before)
        return cls(temperature, strength * found, targets.amax(0))


def excess_error(logits: Tensor, labels: Tensor) -> float:
    """The error above that at which a correction begins to pay; or 0."""
    excess = (int((logits.argmax(1) != labels).sum()) - _CHANCE_ERRORS) / len(labels) - _USUAL_ERROR
    return excess if excess > 1e-9 else 0  # rounding must not decide, as it would for 2 errors in 8


def likelihood(probability: Tensor, classes: int) -> Tensor:
    """Of a label whose class has this probability, if some labels are drawn at random."""
    return (1 - _WRONG_LABELS) * probability + _WRONG_LABELS / classes


def best_temperature(logits: Tensor, labels: Tensor, capped: bool = True) -> Tensor:
    """The most probable one, under a log-normal prior. Only with no cap can the model alone explain random labels."""
    top, steps = (math.log(_MAX_TEMPERATURE), 10) if capped else (4, 23)
    logs = torch.linspace(-1.5, top, steps, device="cpu")
    own = torch.stack([(logits / each).softmax(1).gather(1, labels[:, None])[:, 0] for each in logs.exp()])
    return logs[(likelihood(own, logits.shape[1]).log().sum(1) - logs.square() / 2).argmax()].exp()
