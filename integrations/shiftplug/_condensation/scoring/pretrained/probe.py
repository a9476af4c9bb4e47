"""The linear probe: logistic regression on features of unit length."""

import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PROBE = {"C": 100.0}  # features of unit length need large weights, so the penalty is weak


class ProbeHead(nn.Module):
    """From features to logits."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(weight), nn.Parameter(bias)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(F.normalize(features), self.weight, self.bias)


def fit_probe(features: Tensor, outputs: Tensor) -> ProbeHead:
    """`outputs` run from 0, and miss none. Every class counts alike, as it does in a set. Nothing is random."""
    from sklearn.linear_model import LogisticRegression  # slow to import

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")  # one image per class is expected
        probe = LogisticRegression(**PROBE, class_weight="balanced", max_iter=1000)
        fitted = probe.fit(F.normalize(features).double().numpy(), outputs.numpy())
    weight, bias = torch.from_numpy(fitted.coef_).float(), torch.from_numpy(fitted.intercept_).float()
    if len(weight) == 1:  # of two classes, it gives the difference of the logits
        weight, bias = torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2
    return ProbeHead(weight, bias)
