"""Each channel's mean and standard deviation, by which a network's input is normalised."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from shiftplug._data.disk_array import piece_rows
from shiftplug._data.image_set import Moments, as_float


def channel_moments(batches: Iterable[Tensor]) -> Moments:
    """Each channel's mean and standard deviation. A constant channel gets 1, so that dividing is safe."""
    total = squares = torch.zeros((), dtype=torch.float64)
    pixels = 0
    for batch in batches:
        for chunk in batch.split(piece_rows(batch.shape[1:])):
            values = as_float(chunk).double()
            total, squares = total + values.sum((0, 2, 3)), squares + values.square().sum((0, 2, 3))
            pixels += values[:, 0].numel()
    mean = total / pixels
    std = (squares / pixels - mean.square()).clamp(min=0).sqrt()
    return tuple(mean.tolist()), tuple(std.where(std > 1e-6, 1.0).tolist())


def _per_channel(values: Sequence[float], images: Tensor) -> Tensor:
    return images.new_tensor(values).view(-1, 1, 1)


def normalize(images: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """From the [0, 1] scale to a network's: subtract `mean`, and divide by `std`.

    Args:
        images: Floats (N, C, H, W).
        mean: A value for each channel.
        std: A value for each channel.

    Returns:
        Images of the same shape.

    Example:
        >>> normalize(torch.ones(1, 1, 1, 1), [0.5], [0.25]).item()
        2.0
    """
    return (images - _per_channel(mean, images)) / _per_channel(std, images)


def denormalize(images: Tensor, mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """From a network's scale back to the [0, 1] scale.

    Args:
        images: Floats (N, C, H, W).
        mean: A value for each channel.
        std: A value for each channel.

    Returns:
        Images of the same shape, unclipped.

    Example:
        >>> denormalize(torch.ones(1, 1, 1, 1), [0.5], [0.25]).item()
        0.75
    """
    return images * _per_channel(std, images) + _per_channel(mean, images)
