"""Four half-size images in the place of one, as in IDC (Kim et al., ICML 2022)."""

import torch
import torch.nn.functional as F
from torch import Tensor


def unpack(slots: Tensor) -> Tensor:
    """(N, C, H, W) to (4 N, C, H, W): each slot's quarters in reading order, enlarged bilinearly. Differentiable.

    Of an odd side, the first half is the longer.
    """
    quarters = (quarter for half in slots.tensor_split(2, dim=2) for quarter in half.tensor_split(2, dim=3))
    enlarged = [F.interpolate(quarter, slots.shape[2:], mode="bilinear") for quarter in quarters]
    return torch.stack(enlarged, dim=1).flatten(0, 1)
