"""The median, which ONNX lacks. Its TopK takes three times as long as counting does."""

import torch
from torch import Tensor

_MIN_COUNTED = 2**13  # values; fewer are selected from, exactly
_HALVINGS = 13


def median(sizes: Tensor) -> Tensor:
    """Of the last dimension, which stays with one item. Of many values, it is right to 1/8000 of their mean.

    None is negative, so the median is at most twice the mean. Each count halves that range.
    """
    count = sizes.shape[-1]
    if count < _MIN_COUNTED:
        return sizes.topk((count + 1) // 2, largest=False, sorted=False).values.amax(-1, keepdim=True)
    guess = step = sizes.mean(-1, keepdim=True)
    for _ in range(_HALVINGS):
        step = step / 2
        guess = guess + step * torch.sign(count / 2 - 0.25 - (sizes < guess).float().sum(-1, keepdim=True))
    return guess
