"""The two prompts, and where they go: x_p = x + omega + psi."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plugin_vdp._published.options import Placement
from shiftplug import ShiftplugError

Corner = tuple[int, int]  # top and left

_ANCHORS = {
    "center": (0.5, 0.5),
    "top-left": (0, 0),
    "top-right": (0, 1),
    "bottom-left": (1, 0),
    "bottom-right": (1, 1),
}


class Prompts(nn.Module):
    """Two square patches, added to the image. They start at zero, so the first prediction is the model's own.

    The agnostic patch lies `distance` pixels to the right of the specific one. Either may be absent.
    """

    def __init__(self, channels: int, size: int, distance: int, *, specific: bool, agnostic: bool) -> None:
        super().__init__()
        self.size, self.distance = size, distance
        self.specific = nn.Parameter(torch.zeros(channels, size, size)) if specific else None  # omega
        self.agnostic = nn.Parameter(torch.zeros(channels, size, size)) if agnostic else None  # psi

    def place(self, images: Tensor, placement: Placement, generator: torch.Generator | None = None) -> Corner:
        """The corner of the box around both patches."""
        height, width = images.shape[2:]
        below, beside = height - self.size, width - self.size - abs(self.distance)
        if below < 0 or beside < 0:
            raise ShiftplugError(
                f"vdp: prompts of size {self.size} at distance {self.distance} do not fit in images of "
                f"{height} x {width}; lower size or distance"
            )
        if placement == "random":
            top, left = (int(torch.randint(room + 1, (), generator=generator)) for room in (below, beside))
            return top, left
        down, across = _ANCHORS[placement]
        return int(down * below), int(across * beside)

    def forward(self, images: Tensor, corner: Corner) -> Tensor:
        height, width = images.shape[2:]
        top = corner[0]
        for patch, offset in ((self.specific, -self.distance), (self.agnostic, self.distance)):
            if patch is not None:
                left = corner[1] + max(offset, 0)
                images = images + F.pad(patch, (left, width - left - self.size, top, height - top - self.size))
        return images

    @torch.no_grad()
    def follow(self, student: "Prompts", ema: float) -> None:
        """The teacher's update: theta' = ema * theta' + (1 - ema) * theta."""
        for own, other in zip(self.parameters(), student.parameters(), strict=True):
            own.lerp_(other, 1 - ema)

    @torch.no_grad()
    def restore(self, chance: float, generator: torch.Generator) -> None:
        """CoTTA's stochastic restoration. Nothing else bounds the prompts on a long stream."""
        for patch in self.parameters():
            patch.masked_fill_((torch.rand(patch.shape, generator=generator) < chance).to(patch.device), 0)


class FixedPrompts(nn.Module):
    """The prompts at one place. A corner moves inwards for an image that is too small for it."""

    def __init__(self, prompts: Prompts, place: Corner | Placement) -> None:
        super().__init__()
        self.prompts, self.place = prompts, place

    def forward(self, images: Tensor) -> Tensor:
        if isinstance(self.place, str):
            return self.prompts(images, self.prompts.place(images, self.place))
        top, left = map(min, self.place, self.prompts.place(images, "bottom-right"))
        return self.prompts(images, (top, left))
