"""Near-duplicates: frames that differ by no more than sensor noise and flicker, anywhere in the picture.

This is much stricter than a repeated scene in `_data/shifts/scenes.py`, where a small object may come and go.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_SIDE = 32  # of a thumbnail
_BLOCKS = (8, 4, 2, 1)  # cells each way. Noise averages out over a block, and a faint change of a large area does not
_NOISE_LIMIT = 7.0  # standard deviations, which noise does not reach in any cell of thousands of frames
_MOST_NOISE = 0.15  # the standard deviation of a pixel; more than that is content
_FLICKER = 0.25  # of a thumbnail's standard deviation, so that dark frames are told apart too
_AT_ONCE = 128  # thumbnails


class Thumbnails:
    """For frames of about this size."""

    def __init__(self, height: int, width: int) -> None:
        self.side = min(_SIDE, height, width)
        self.most_noise = _MOST_NOISE * math.sqrt(2 / (height * width)) * self.side  # of two cells' difference

    def of(self, images: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(images, self.side).expand(-1, 3, -1, -1)

    def repeats(self, thumbnail: Tensor, others: Sequence[Tensor]) -> Tensor:
        """Whether each of `others` is a near-duplicate of `thumbnail`."""
        parts = (torch.stack([*others[start : start + _AT_ONCE]]) for start in range(0, len(others), _AT_ONCE))
        return torch.cat([thumbnail.new_zeros(0, dtype=torch.bool), *(self._repeats(thumbnail, p) for p in parts)])

    def _repeats(self, thumbnail: Tensor, others: Tensor) -> Tensor:
        change = others.sub_(thumbnail)
        flicker = _FLICKER * thumbnail.std((1, 2), correction=0).mean() + 1 / 255
        # Second differences of white noise have twice its standard deviation, and those of content have little.
        noise = (change.diff(dim=2).diff(dim=3).abs_().mean((1, 2, 3)) * math.sqrt(math.pi / 2) / 2).nan_to_num()
        same = noise <= self.most_noise
        for block in (each for each in _BLOCKS if each <= self.side):
            rows = same.nonzero()[:, 0]
            largest = F.avg_pool2d(change[rows], block).abs_().amax((1, 2, 3))
            same[rows] = largest <= _NOISE_LIMIT * noise[rows] / block + flicker
        return same
