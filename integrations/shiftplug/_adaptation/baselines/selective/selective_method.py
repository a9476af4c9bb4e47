"""What the selective baselines share: a scale for entropy, the source's weights, and the layers that stay fixed."""

import math
import re

import torch
from torch import nn

from shiftplug._adaptation.baselines.gradient_method import GradientMethod, OptionsT
from shiftplug._models.norm_layers import norm_parameters

# The authors' choice, by name: a ResNet's fourth stage, and a ViT's blocks 9 to 11 and its last norm.
_TOP_LAYERS = re.compile(r"(^|\.)(layer4|blocks\.(9|10|11))\.|^(network\.)*norm\.")


def share_of_entropy(share: float, classes: int) -> float:
    """That share of the highest entropy, which is a uniform prediction's."""
    return share * math.log(classes)


def lower_norm_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The norm layers' weights, without those of the top layers unless there are no others."""
    top = {weight for name, weight in model.named_parameters() if _TOP_LAYERS.search(name)}
    return [weight for weight in norm_parameters(model) if weight not in top] or norm_parameters(model)


class SelectiveMethod(GradientMethod[OptionsT], seed_globals=False):
    """One that keeps the source's weights."""

    def prepare(self, shape: tuple[int, int, int]) -> None:
        super().prepare(shape)
        self.source = nn.ParameterList(weight.detach().clone() for weight in self.weights).requires_grad_(False)

    @torch.no_grad()
    def recover(self) -> None:
        """Go back to the source's weights, with a new optimizer."""
        torch._foreach_copy_(self.weights, list(self.source))
        self.optimizer.state.clear()
