"""Self-training of the norm layers: Tent (Wang et al., ICLR 2021), and pseudo-labelling (Lee, 2013)."""

import torch.nn.functional as F
from torch import Tensor

from shiftplug._adaptation.baselines.gradient_method import GradientMethod
from shiftplug._adaptation.baselines.options import GradientOptions
from shiftplug._adaptation.method import task_of


class Tent(GradientMethod[GradientOptions], seed_globals=False, tasks=("classification", "segmentation")):
    options_type = GradientOptions

    def step(self, images: Tensor) -> Tensor:
        logits = self.model(images)
        self.descend(task_of(self, logits).uncertainty(logits).mean())
        return logits


class PseudoLabel(GradientMethod[GradientOptions], seed_globals=False, tasks=("classification", "segmentation")):
    options_type = GradientOptions

    def step(self, images: Tensor) -> Tensor:
        logits = self.model(images)
        self.descend(F.cross_entropy(logits, task_of(self, logits).predictions(logits)))
        return logits
