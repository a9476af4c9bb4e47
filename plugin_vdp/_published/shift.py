"""Domain-shift detection."""

import torch
from torch import Tensor, nn


class ShiftDetector(nn.Module):
    """A domain ends when |Conf_t+1 - Conf_t| > S, where Conf is a batch's mean top probability."""

    confidence: Tensor  # of the last batch; 0, which no batch can have, before the first
    shifts: Tensor  # how many so far

    def __init__(self, threshold: float) -> None:
        super().__init__()
        self.threshold = threshold
        self.register_buffer("confidence", torch.tensor(0.0))
        self.register_buffer("shifts", torch.tensor(0))

    @torch.no_grad()
    def forward(self, logits: Tensor) -> bool:
        """Whether this batch is the first of a new domain."""
        confidence = logits.softmax(dim=1).amax(dim=1).mean()
        shifted = bool((self.confidence > 0) & ((confidence - self.confidence).abs() > self.threshold))
        self.confidence.copy_(confidence)
        self.shifts += shifted
        return shifted
