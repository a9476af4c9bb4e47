"""How well a classifier's probabilities match what happens."""

import torch
from torch import Tensor

BINS = 15  # of equal width, as in Guo et al., ICML 2017
_LEAST_LOG_PROBABILITY = -100.0  # so that one answer of exactly 0 does not make a mean infinite


def judged(logits: Tensor, labels: Tensor) -> Tensor:
    """Two rows, with a column for each image: its highest probability, and minus the log of its label's."""
    logs = logits.float().nan_to_num().log_softmax(dim=1)
    own = logs.gather(1, labels[:, None])[:, 0].clamp(min=_LEAST_LOG_PROBABILITY)
    return torch.stack([logs.amax(dim=1).exp(), -own])


class Calibration:
    """The sums for one domain."""

    def __init__(self) -> None:
        self.gaps = torch.zeros(BINS, dtype=torch.float64)  # in each bin of confidence: its sum, less the right answers
        self.loss, self.images = 0.0, 0

    def add(self, confidence: Tensor, losses: Tensor, right: Tensor) -> None:
        bins = ((confidence * BINS).ceil().long() - 1).clamp(0, BINS - 1)
        self.gaps.index_add_(0, bins, confidence.double() - right.double())
        self.loss += float(losses.double().sum())
        self.images += len(right)

    @property
    def error(self) -> float:
        """The expected calibration error, in percent."""
        return round(100 * float(self.gaps.abs().sum()) / self.images, 4)

    @property
    def mean_loss(self) -> float:
        """The negative log-likelihood, in nats."""
        return round(self.loss / self.images, 6)
