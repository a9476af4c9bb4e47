"""The median, which ONNX lacks. Its TopK is slow for half of the values, and fast for a few."""

import math

import torch
from torch import Tensor

_MIN_SAMPLED = 2**13  # values; fewer are selected from directly
_STRIDE = 23  # a prime, so that it seldom divides the width
_CORRECTIONS = 2
_BEYOND = 1e30


def median(values: Tensor) -> Tensor:
    """Of the last dimension, which stays with one item.

    A sorted sample gives a value just under the median, and counting corrects that guess. The median is then among
    the few values that follow it. Should it not be, the nearest of them is taken.
    """
    count = values.shape[-1]
    rank = (count - 1) // 2
    if count < _MIN_SAMPLED:
        return values.topk(rank + 1, largest=False, sorted=False).values.amax(-1, keepdim=True)
    sample, few = values[..., ::_STRIDE].sort().values, 4 * math.isqrt(count)
    aim = rank - few // 2
    place = torch.full_like(sample[..., :1], aim / _STRIDE)
    for _ in range(_CORRECTIONS + 1):
        is_below = (values < sample.gather(-1, place.clamp(0.0, sample.shape[-1] - 1.0).long())).float()
        below = is_below.sum(-1, keepdim=True)
        place = place + (aim - below) / _STRIDE
    following = (values + _BEYOND * is_below).topk(few, largest=False).values
    return following.gather(-1, (rank - below).clamp(0.0, few - 1.0).long())
