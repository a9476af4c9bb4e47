"""Resizing and padding inside a model, so that a prompt and its gradient work on the camera's own pixels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shiftplug._models.tasks import Warp

Sides = tuple[int, int]


@dataclass(frozen=True)
class Placement:
    """Where a frame lies in the network's input. Around it is padding."""

    sides: Sides
    canvas: Sides
    corner: Sides = (0, 0)  # top and left


@dataclass(frozen=True)
class InnerResize:
    """A forward pre-hook, and no wrapper, so the network's weights keep their names."""

    place: Callable[[Sides], Placement]  # from a frame's height and width
    interpolation: str = "bilinear"
    fill: tuple[float, ...] = (0.0,)  # of the padding, once normalised
    masked: bool = False  # the network is also told where the frame lies, and predicts in shares of the frame alone

    def __call__(self, network: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Any, ...]:
        images = inputs[0]
        own = int(images.shape[2]), int(images.shape[3])
        placed = self.place(own)
        (height, width), (top, left) = placed.sides, placed.corner
        if placed.sides != own:
            smooth = self.interpolation == "bicubic" or height < own[0] or width < own[1]  # as Pillow resizes
            exact = images.to(torch.promote_types(images.dtype, torch.float32))
            images = F.interpolate(exact, placed.sides, mode=self.interpolation, antialias=smooth).to(images.dtype)
        if placed.sides != placed.canvas:
            fill = images.new_tensor(self.fill).view(-1, 1, 1)
            bottom, right = placed.canvas[0] - top - height, placed.canvas[1] - left - width
            images = fill + F.pad(images - fill, (left, right, top, bottom))
            if self.masked:
                frame = images.new_ones(images.shape[0], height, width, dtype=torch.long)
                return images, F.pad(frame, (left, right, top, bottom))
        return images, *inputs[1:]

    def without_padding(self, output: Any, images: Tensor) -> Any:
        """The map or the boxes of the frame alone, from an `output` that was read as if there were no padding."""
        own = int(images.shape[2]), int(images.shape[3])
        placed = self.place(own)
        if self.masked or placed.sides == placed.canvas:
            return output
        spans = zip(placed.corner, placed.sides, placed.canvas, strict=True)
        (top, height), (left, width) = ((start / whole, side / whole) for start, side, whole in spans)  # as shares
        if isinstance(output, Tensor):
            view = Warp(torch.tensor([[width, 0, 2 * left + width - 1], [0, height, 2 * top + height - 1]]))
            return view(output)
        shift, scale = output[0]["boxes"].new_tensor([[left * own[1], top * own[0]] * 2, [width, height] * 2])
        return [found | {"boxes": (found["boxes"] - shift) / scale} for found in output]


def shorter_side(side: int, sides: Sides) -> Placement:
    resized = side * sides[0] // min(sides), side * sides[1] // min(sides)
    return Placement(resized, resized)
