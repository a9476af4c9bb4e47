"""DeYO (Lee et al., ICLR 2024): entropy on the images whose prediction is sure, and rests on the object's shape."""

from dataclasses import dataclass
from typing import Annotated

import torch
import torch.nn.functional as F
from annotated_types import Ge, Interval
from torch import Tensor, nn

from shiftplug._adaptation.baselines.gradient_method import (
    GradientMethod,
    entropy,
    lower_norm_parameters,
    share_of_entropy,
)
from shiftplug._adaptation.baselines.options import SHARE, GradientOptions

_WEIGHT_MARGIN = 0.4  # the paper's Ent0, as a share of the highest entropy


@dataclass(frozen=True, kw_only=True)
class Options(GradientOptions):
    entropy_margin: Annotated[float, SHARE, "It learns from images below this share of the highest entropy"] = 0.5
    plpd: Annotated[
        float, Interval(ge=-1, le=1), "The least that an image's top probability must fall when its patches move"
    ] = 0.2
    patches: Annotated[int, Ge(2), "The patches along each side"] = 4


def shuffled_patches(images: Tensor, patches: int, generator: torch.Generator) -> Tensor:
    """Each image with its patches in an order of its own. That destroys shapes, and keeps textures."""
    count, channels, *size = images.shape
    height, width = (max(side // patches, 1) for side in size)
    even = _resized(images, [patches * height, patches * width])
    tiles = even.reshape(count, channels, patches, height, patches, width).permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
    order = torch.rand(count, patches**2, generator=generator).argsort(dim=1)
    order += patches**2 * torch.arange(count)[:, None]
    grid = tiles[order.to(images.device)].unflatten(1, (patches, patches))
    return _resized(grid.permute(0, 3, 1, 4, 2, 5).reshape(even.shape), size)


def _resized(images: Tensor, size: list[int]) -> Tensor:
    return images if size == list(images.shape[2:]) else F.interpolate(images, size, mode="bilinear")


class DeYO(GradientMethod[Options], seed_globals=False):
    options_type = Options

    def trainable(self, model: nn.Module) -> list[nn.Parameter]:
        return lower_norm_parameters(model)

    def step(self, images: Tensor) -> Tensor:
        logits = self.model(images)
        entropies = entropy(logits)
        sure = entropies < share_of_entropy(self.options.entropy_margin, self.classes)
        if not sure.any():
            return logits
        entropies = entropies[sure]
        with torch.no_grad():
            probability, label = logits[sure].softmax(dim=1).max(dim=1, keepdim=True)
            destroyed = self.model(shuffled_patches(images[sure], self.options.patches, self.generator)).softmax(dim=1)
            plpd = (probability - destroyed.gather(1, label))[:, 0]  # the pseudo-label probability difference
            importance = (share_of_entropy(_WEIGHT_MARGIN, self.classes) - entropies).exp() + plpd.exp()
        if (chosen := plpd > self.options.plpd).any():
            self.descend((importance * entropies)[chosen].mean())
        return logits
