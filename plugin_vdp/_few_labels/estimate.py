"""The gain on a stream, from labelled frames that are no random sample of it."""

import math
from dataclasses import dataclass

import torch
from scipy.special import stdtrit
from torch import Tensor

from shiftplug.toolkit import MAX_LABELLED, Gain

_MAX_FITTED = 0.368  # Efron's (1983) weight of the error on the training data
_MAX_NEEDED = 10  # times as many labels; a larger forecast is mostly noise
_LARGE_GAIN = 0.2  # in a frame's mask or boxes. A classifier's prediction gains or loses 1


@dataclass(frozen=True)
class Errors:
    """Of each labelled frame, from 0 to 1."""

    before: Tensor
    held_out: Tensor  # cross-validated over the whole choice
    fitted: Tensor  # with its own label in the head's fit
    nearest: Tensor  # its cosine with the nearest of the others

    def gain(self, counts: Tensor, cosines: float, choice: str, measure: str) -> Gain:
        """Each frame weighs as many of the stream's frames as it is the nearest to.

        `counts` has those numbers, and `cosines` is the sum of those frames' cosines with their nearest. A picked frame
        is a cluster's centre, so one that is held out is further from any label than the stream's frames are, and gains
        less. Its error is therefore moved towards the fitted one, by the fraction of that distance that they lack.
        """
        weights, count = (counts + 1) / (counts + 1).sum(), len(counts)
        before = 100 * float(weights @ self.before)
        if not choice:
            return Gain(count, before, before, 0.0, 0.0, 0, choice, measure)
        of_held_out, of_stream = weights @ self.nearest, (cosines + self.nearest.sum()) / (counts + 1).sum()
        fraction = float(((of_stream - of_held_out) / (1 - of_held_out + 1e-6)).clamp(0, _MAX_FITTED))
        held_out, fitted = (before - 100 * float(weights @ errors) for errors in (self.held_out, self.fitted))
        gain = held_out + fraction * (fitted - held_out)
        half = 100 * half_width(self.before - self.held_out, weights, 1 if measure == "error" else _LARGE_GAIN)
        unknown = 0 if counts.any() else _MAX_FITTED * max(fitted - held_out, 0)  # until there is a stream
        low, high = max(gain - half, -100.0), min(gain + half + unknown, 100.0)
        return Gain(count, before, before - gain, low, high, more_labels(count, gain, half), choice, measure)


def more_labels(count: int, gain: float, half: float) -> int | None:
    """That would take the interval clear of zero, since it narrows as the root of their number. None if too many."""
    if half < abs(gain):
        return 0
    needed = count * (half / gain) ** 2 if gain else math.inf
    return math.floor(needed - count) + 1 if needed < min(_MAX_NEEDED * count, MAX_LABELLED) else None


def half_width(gains: Tensor, weights: Tensor, large: float) -> float:
    """Of the 90% interval for their weighted mean.

    As in Agresti and Min (2005), half a `large` gain and half a loss are added, since a few frames may show neither.
    """
    squares, count = weights.square(), len(gains)
    variance = squares @ (gains - weights @ gains).square() * count / (count - 1) + (large * squares.sum()) ** 2
    return float(stdtrit(max(1 / float(squares.sum()) - 1, 1), 0.95) * torch.sqrt(variance))
