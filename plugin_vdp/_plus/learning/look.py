"""The look of some images: the statistics of their signatures. It stands in for layers that cannot be seen."""

import torch
from torch import Tensor

from plugin_vdp._plus.learning.guard import Trial
from plugin_vdp._plus.routing.signature import signatures_of, usual_deviations


def look_of(images: Tensor) -> Tensor:
    """The mean and the variance of their signatures, as two rows."""
    signatures = signatures_of(images.float())
    return torch.stack([signatures.mean(0), signatures.var(0, correction=0)])


def _distance(look: Tensor, clean: Tensor) -> float:
    """Between the mean signatures: the root mean square, in the clean images' deviations."""
    variance = clean[1] + (usual_deviations(clean.shape[1], clean.device) / 2).square()
    return float(((look[0] - clean[0]).square() / variance).mean().sqrt())


def look_gain(trial: Trial, over: Trial, clean: Tensor) -> float | None:
    """How much nearer it looks to the clean images. None if there are none, or they have other channels."""
    if trial.statistics.shape != clean.shape:
        return None
    return _distance(over.statistics, clean) - _distance(trial.statistics, clean)
