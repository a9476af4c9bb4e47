"""Test-time normalisation (Schneider et al., 2020)."""

from torch import nn

from shiftplug._adaptation.method import Method
from shiftplug._core.errors import ShiftplugError
from shiftplug._models.norm_layers import use_batch_statistics


class Norm(Method, seed_globals=False):
    """BatchNorm uses each test batch's own statistics."""

    def __init__(self, model: nn.Module, *, seed: int = 0) -> None:
        super().__init__(model, seed=seed)
        if not use_batch_statistics(self.model):
            self.model.require_layers("norm")
            raise ShiftplugError("norm needs BatchNorm layers, and this model has none; choose another method")
