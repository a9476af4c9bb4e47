"""Four half-size images in the place of one, as in IDC (Kim et al., ICML 2022)."""

import torch
import torch.nn.functional as F
from torch import Tensor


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
