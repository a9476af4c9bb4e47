"""Four half-size images in the place of one, as in IDC (Kim et al., ICML 2022)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shiftplug._condensation.sets.whitening import cosines


def unpack(slots: Tensor) -> Tensor:
    """Enlarge each slot's four quarters, in reading order, to four whole images. It is bilinear, and differentiable.

    Args:
        slots: Floats (N, C, H, W). Of an odd side, the first half is the longer.

    Returns:
        Images (4 N, C, H, W).

    Example:
        >>> unpack(torch.tensor([[[[1.0, 2.0], [3.0, 4.0]]]])).mean((1, 2, 3))
        tensor([1., 2., 3., 4.])
    """
    quarters = (quarter for half in slots.tensor_split(2, dim=2) for quarter in half.tensor_split(2, dim=3))
    enlarged = [F.interpolate(quarter, slots.shape[2:], mode="bilinear") for quarter in quarters]
    return torch.stack(enlarged, dim=1).flatten(0, 1)


def pack(images: Tensor, *, sharp: bool = False) -> Tensor:
    """Shrink each four images into the quarters of a slot, which `unpack` reads. It is differentiable.

    Args:
        images: Floats (4 N, C, H, W).
        sharp: Make up for the blur of unpacking, so that the lower half of each side's frequencies comes back exactly.
            It suits a `Whitening` that removes the rest. Left out, pixels are averaged.

    Returns:
        Slots (N, C, H, W).

    Example:
        >>> pack(torch.arange(4.0).view(4, 1, 1, 1).expand(4, 1, 2, 2))
        tensor([[[[0., 1.],
                  [2., 3.]]]])
    """
    heights, widths = (((side + 1) // 2, side // 2) for side in images.shape[2:])
    small = [_shrink(images[at::4], (heights[at // 2], widths[at % 2]), sharp) for at in range(4)]
    return torch.cat([torch.cat(small[:2], dim=3), torch.cat(small[2:], dim=3)], dim=2)


def _shrink(images: Tensor, size: tuple[int, int], sharp: bool) -> Tensor:
    """By matrices, which work on any device for any side."""

    def along(side: int, part: int) -> Tensor:
        if not sharp:
            return F.adaptive_avg_pool1d(torch.eye(side), part).T.to(images)
        enlarge, low = F.interpolate(torch.eye(part)[None], side, mode="linear")[0].T, cosines(side)[:part]
        return torch.linalg.solve(low @ enlarge, low).to(images)

    return along(images.shape[2], size[0]) @ images @ along(images.shape[3], size[1]).T
