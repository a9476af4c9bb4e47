"""Fixed distortions, under each of which a backbone acts as another network.

Texture that only fools the backbone stops doing so when it is rescaled, turned or recoloured. What still matches the
real images in every view is content, which other backbones see too. Images are resampled by products with matrices,
whose gradient is repeatable on a GPU too.
"""

from contextlib import suppress
from dataclasses import dataclass
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shiftplug.toolkit import Backbone

_ZOOM = 0.08
_SHIFT = 0.05  # of a side


def draw_warps(count: int) -> Tensor:
    """A scale and an offset for each image's height and width, (count, 2, 2).

    None mirrors, since a mirror image may be of another class.
    """
    scales = (1 + _ZOOM * (2 * torch.rand(count, 1) - 1)).repeat(1, 2)
    return torch.stack([scales, 2 * _SHIFT * (2 * torch.rand(count, 2) - 1)], dim=2)


def warp(images: Tensor, warps: Tensor) -> Tensor:
    """The pixel at `x`, from -1 to 1, is read from `scale * x + offset`: bicubic, and reflected at the edges."""
    down, across = (_resampling(images.shape[2 + axis], warps[:, axis]).to(images.device) for axis in (0, 1))
    return down @ images @ across.mT


def shrink(images: Tensor, factor: float) -> Tensor:
    """Bicubic, with antialiasing."""
    down, across = (
        F.interpolate(torch.eye(side)[None, None], (side, max(1, round(factor * side))), mode="bicubic", antialias=True)
        for side in images.shape[2:]
    )
    return down[0, 0].T.to(images.device) @ images @ across[0, 0].to(images.device)


def pixel_centres(side: int) -> Tensor:
    return (2 * torch.arange(side) + 1 - side) / side


def _resampling(side: int, warps: Tensor) -> Tensor:
    """For each image, the matrix from a line of its pixels to the warped line: (images, 1, side, side)."""
    places = warps[:, :1] * pixel_centres(side) + warps[:, 1:]
    grid = torch.stack([places, torch.zeros_like(places)], dim=-1)[None]
    lines = torch.eye(side).view(1, side, 1, side)
    return F.grid_sample(lines, grid, "bicubic", "reflection", align_corners=False).permute(2, 0, 3, 1)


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
