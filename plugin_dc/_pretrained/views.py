"""Fixed distortions, under each of which a backbone acts as another network.

Texture that only fools the backbone stops doing so when it is rescaled, turned or recoloured. What still matches the
real images in every view is content, which other backbones see too.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from plugin_dc._pretrained.warps import warp


@dataclass(frozen=True)
class View:
    """Real and synthetic images get the same one, so it need not keep an image's class recognisable."""

    zoom: float = 1.0
    quarter_turns: int = 0
    inverted: bool = False
    reversed_channels: bool = False
    mirrored: bool = False

    def __call__(self, images: Tensor) -> Tensor:
        if self.zoom != 1:
            images = warp(images, torch.tensor([[[1 / self.zoom, 0.0]] * 2]))
        if self.quarter_turns:
            is_square = images.shape[2] == images.shape[3]
            images = images.rot90(self.quarter_turns if is_square else 2, (2, 3))
        images = images.flip(3) if self.mirrored else images
        images = images.flip(1) if self.reversed_channels else images
        return 1 - images if self.inverted else images


PLAIN = View()
DISTORTED = (
    View(0.57, mirrored=True),
    View(0.43, quarter_turns=1),
    View(0.57, inverted=True),
    View(1.5, mirrored=True),
    View(0.57, quarter_turns=2, reversed_channels=True),
    View(0.71, quarter_turns=3),
)
