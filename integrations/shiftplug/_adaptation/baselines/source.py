"""The baselines that train nothing: the model alone, and test-time normalisation (Schneider et al., 2020)."""

from torch import nn

from shiftplug._adaptation.method import Method
from shiftplug._core.errors import ShiftplugError
from shiftplug._models.norm_layers import batch_norms, frozen_batch_norms, thaw_batch_norms, use_batch_statistics
from shiftplug._models.tasks import CLASSIFICATION

_NO_LAYERS = "norm needs BatchNorm layers, and this model has none; choose another method"


class Source(Method, seed_globals=False, tasks=("classification", "segmentation", "detection")):
    """The model as it is, which every gain is measured against."""


class Norm(Method, seed_globals=False, tasks=("classification", "segmentation", "detection")):
    """BatchNorm uses each test batch's own statistics. In a segmenter or a detector, frozen BatchNorm does too."""

    def __init__(self, model: nn.Module, *, seed: int = 0) -> None:
        super().__init__(model, seed=seed)
        if not use_batch_statistics(self.model):
            self.model.require_layers("norm")
            if self.model.task == CLASSIFICATION or not frozen_batch_norms(self.model):
                raise ShiftplugError(_NO_LAYERS)

    def prepare(self, shape: tuple[int, int, int]) -> None:
        if self.model.task not in (None, CLASSIFICATION):
            for layer in thaw_batch_norms(self.model):
                use_batch_statistics(layer)
        elif not batch_norms(self.model):
            self.model(self.model.blank_images(shape))  # if it cannot take such images, that is the fault to report
            raise ShiftplugError(_NO_LAYERS)
