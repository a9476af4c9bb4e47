"""Fixed distortions, under each of which a backbone acts as another network.

Texture that only fools the backbone stops doing so when it is rescaled, turned or recoloured. What still matches the
real images in every view is content, which other backbones see too.
"""

from contextlib import suppress
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor, nn

from plugin_dc._pretrained.warps import shrink, warp
from shiftplug.toolkit import Backbone


@dataclass(frozen=True)
class View:
    """Real and synthetic images get the same one, so it need not leave an image's class recognisable."""

    zoom: float = 1.0
    quarter_turns: int = 0
    flipped: tuple[int, ...] = ()  # axes: 1 swaps red and blue, and 3 mirrors
    inverted: bool = False

    def apply(self, images: Tensor, may_shrink: bool) -> Tensor:
        """A smaller image is quicker. If it must keep its size, reflections fill the rest."""
        if self.zoom < 1 and may_shrink:
            images = shrink(images, self.zoom)
        elif self.zoom != 1:
            images = warp(images, torch.tensor([[[1 / self.zoom, 0.0]] * 2]))
        is_square = images.shape[2] == images.shape[3]
        images = images.rot90(self.quarter_turns if is_square else 2 * bool(self.quarter_turns), (2, 3))
        images = images.flip(self.flipped)
        return 1 - images if self.inverted else images


PLAIN = View()
DISTORTED = (
    View(4 / 7, flipped=(3,)),  # 224 pixels become 128
    View(3 / 7, quarter_turns=1),
    View(4 / 7, inverted=True),
    View(1.5, flipped=(3,)),
    View(4 / 7, quarter_turns=2, flipped=(1,)),
    View(5 / 7, quarter_turns=3),
)


class ViewedBackbone(nn.Module):
    """A backbone in one view, for images that it has already fitted. `shape` is that of the data."""

    def __init__(self, backbone: Backbone, view: View, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.backbone, self.view = backbone, view
        blank = backbone.fit(torch.zeros(2, *shape)).to(backbone.device)
        # The quickest way that works. A network may take one size only, or call `view` on its activations.
        for may_shrink, layout in product((True, False), (torch.channels_last, torch.contiguous_format)):
            self.may_shrink, self.layout = may_shrink, layout
            with suppress(Exception):  # it may fail in any way; if the last way fails too, the first real call says why
                if self(blank).shape[1] == backbone.width:
                    break

    def forward(self, fitted: Tensor) -> Tensor:
        images = self.view.apply(fitted, self.may_shrink)
        return self.backbone(images.contiguous(memory_format=self.layout), fit=False).float()
