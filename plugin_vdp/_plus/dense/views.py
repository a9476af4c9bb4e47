"""A frame's view: its middle, at one size for the whole stream. Routing and learning see only views.

So frames of many sizes share a domain, and a large frame costs no more to learn from than a small one. No view is
resized, since that would change the noise and the blur that a prompt is to undo.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from plugin_vdp._plus.routing.signature import JPEG_BLOCK

_MAX_PIXELS = 2**19
_SIDE_MULTIPLE = 64  # which any network's strides divide


@torch.no_grad()
def view_size(shape: tuple[int, int, int], model: nn.Module) -> tuple[int, int]:
    """For a stream whose first frame has this shape. It is the whole frame if that is small, or the model needs it."""
    channels, height, width = shape
    if (scale := (_MAX_PIXELS / (height * width)) ** 0.5) >= 1:
        return height, width
    down, across = (min(max(int(side * scale) // _SIDE_MULTIPLE, 1) * _SIDE_MULTIPLE, side) for side in shape[1:])
    try:
        model(model.get_buffer("mean").new_zeros(1, channels, down, across))
    except Exception:  # a model that takes one size fails in any way on another
        return height, width
    return down, across


def views_of(frames: Tensor, size: Sequence[int]) -> Tensor:
    """A side that is too long is cut, and one that is too short goes on as its mirror image."""
    for dim, wanted in enumerate(size, start=2):
        side = frames.shape[dim]
        if side > wanted:
            start = (side - wanted) // (2 * JPEG_BLOCK) * JPEG_BLOCK  # so that JPEG's grid stays where it was
            frames = frames.narrow(dim, start, wanted).contiguous()
        elif side < wanted:
            places = torch.arange(wanted, device=frames.device) % (2 * side)
            frames = frames.index_select(dim, places.minimum(2 * side - 1 - places))
    return frames
