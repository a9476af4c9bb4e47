"""The two baselines that learn nothing."""

from torch import nn

from shiftplug._errors import ShiftplugError
from shiftplug._method import Method
from shiftplug.toolkit import use_batch_statistics


class Source(Method):
    """No adaptation."""


class Norm(Method):
    """BatchNorm uses each test batch's own statistics (Schneider et al., 2020)."""

    def __init__(self, model: nn.Module, *, seed: int = 0) -> None:
        super().__init__(model, seed=seed)
        if not use_batch_statistics(self.model):
            raise ShiftplugError("norm needs BatchNorm layers, and this model has none; use source, tent or vdp")
