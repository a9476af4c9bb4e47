"""The two baselines that train the norm layers on nothing but their own prediction."""

import torch.nn.functional as F
from torch import Tensor

from shiftplug.baselines._learner import Learner, cross_entropy


class Tent(Learner):
    """Minimises the prediction's entropy (Wang et al., ICLR 2021)."""

    def step(self, images: Tensor) -> Tensor:
        logits = self.model(images)
        self.descend(cross_entropy(logits, logits).mean())
        return logits


class PseudoLabel(Learner):
    """Takes its top class as the label (Lee, 2013)."""

    def step(self, images: Tensor) -> Tensor:
        logits = self.model(images)
        self.descend(F.cross_entropy(logits, logits.argmax(dim=1)))
        return logits
