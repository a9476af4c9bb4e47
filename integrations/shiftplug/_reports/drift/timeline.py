"""A stream of any length in a few hundred bins, and the time that its frames took."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from shiftplug._data.frames.frame import Place

_MAX_BINS = 480
_STEPS_PER_DOUBLING = 32  # of a time, so a percentile is right to about 1%


@dataclass
class Bin:
    first: Place
    frames: int
    sums: list[float]
    method_shift: bool = False
    unlisted_shift: bool = False  # one of the input, whose part the page has no room for


@dataclass
class Timeline:
    width: int = 1  # frames in a bin; it doubles whenever the bins run out
    bins: list[Bin] = field(default_factory=list)

    def add(self, place: Place, values: Sequence[float], method_shift: bool) -> None:
        if len(self.bins) == _MAX_BINS and self.bins[-1].frames == self.width:
            self.bins, self.width = list(map(_joined, self.bins[::2], self.bins[1::2])), 2 * self.width
        new = Bin(place, 1, list(values), method_shift)
        self.bins.append(_joined(self.bins.pop(), new) if self.bins and self.bins[-1].frames < self.width else new)


def _joined(one: Bin, other: Bin) -> Bin:
    sums = [a + b for a, b in zip(one.sums, other.sums, strict=True)]
    marks = one.method_shift or other.method_shift, one.unlisted_shift or other.unlisted_shift
    return Bin(one.first, one.frames + other.frames, sums, *marks)


@dataclass
class FrameTimes:
    """A frame's time is its batch's, divided among the batch's frames."""

    counts: dict[int, int] = field(default_factory=dict)  # of frames, by the logarithm of their time
    total: float = 0.0
    worst: float = 0.0

    def add(self, seconds: float, frames: int) -> None:
        step = round(_STEPS_PER_DOUBLING * math.log2(max(seconds / frames, 1e-9)))
        self.counts[step] = self.counts.get(step, 0) + frames
        self.total, self.worst = self.total + seconds, max(self.worst, seconds / frames)

    @property
    def mean(self) -> float:
        return self.total / sum(self.counts.values())

    def percentile(self, percent: float) -> float:
        left = percent / 100 * sum(self.counts.values())
        for step in sorted(self.counts):
            if (left := left - self.counts[step]) <= 0:
                break
        return min(2 ** (step / _STEPS_PER_DOUBLING), self.worst)
