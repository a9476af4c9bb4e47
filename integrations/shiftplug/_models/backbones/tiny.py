"""A backbone for checks and tests."""

import torch
from torch import Tensor, nn

from shiftplug._core.provenance import ModelSource
from shiftplug._core.random_state import seeded
from shiftplug._core.runtime import gradients_enabled
from shiftplug._data.preprocessing import Preprocessing, Size, as_size
from shiftplug._models.backbones.backbone import Backbone


class _Quarters(nn.Module):
    """As `AdaptiveAvgPool2d(2)`, which Apple's MPS refuses on odd sides."""

    def forward(self, maps: Tensor) -> Tensor:
        rows, columns = ((slice((side + 1) // 2), slice(side // 2, side)) for side in maps.shape[2:])
        return torch.stack([maps[..., row, column].mean((2, 3)) for row in rows for column in columns], dim=2)


def tiny_backbone(seed: int = 0, size: Size | None = 16) -> Backbone:
    """Two random convolutions, with 32 features. In `quick_options`, write "shiftplug.toolkit:tiny_backbone".

    Args:
        seed: The same seed gives the same weights.
        size: Its input size. With None, images go in at their own.

    Returns:
        A `Backbone` that needs no download.

    Example:
        >>> tiny_backbone().embed(images).equal(tiny_backbone().embed(images))
        True
    """
    with gradients_enabled(), seeded(seed):
        first, second = nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.Conv2d(8, 8, 3, 2, 1, bias=False)
        for layer in (first, second):
            nn.init.kaiming_normal_(layer.weight)
        network = nn.Sequential(first, nn.GELU(), second, nn.GELU(), _Quarters(), nn.Flatten())
        preprocessing = Preprocessing(size=as_size(size), mean=(0.5,), std=(0.25,))
        return Backbone(network, preprocessing, ModelSource(spec="tiny_backbone"))
