"""What the drift report is drawn from. It is plain data, whose size does not grow with the stream."""

import base64
import copy
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from PIL import Image
from pydantic import Field
from torch import Tensor

from shiftplug._data.frames.frame import Place
from shiftplug._reports.drift.evidence import DenseEvidence, DensePredictions, Evidence, Predictions
from shiftplug._reports.drift.shifts import MIN_FRAMES, Shift, Totals, describe_change, find_cuts, find_shift, measure

MAX_PARTS = 40  # on the page: the first, and the latest

_MAX_BINS = 480  # of the timeline
_STEPS_PER_DOUBLING = 32  # of a time, so a percentile is right to about 1%
_MAX_PENDING = 1024  # frames; a shift can be placed this far back
_FADE_FRAMES = 3 * MIN_FRAMES  # a change that goes on within this many frames is still the same shift
_PICTURE_SIDE = 224
_WORDED_ERRORS = 3.0  # between different scenes, a measure is worded if it moved by this many standard errors

_Predicted = Annotated[Predictions | DensePredictions, Field(alias="answers")]  # its key in a checkpoint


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


@dataclass
class Example:
    """One frame as the model was given it. Pictures are `data:` addresses, or empty if none were asked for."""

    place: Place
    predictions: _Predicted
    plain: str
    prompted: str | None  # None if the prompt left it alone, or if there is no prompt
    summary: str  # the method's own words


@dataclass
class _Sample:
    place: Place
    measures: list[float]
    cut: bool
    predictions: _Predicted
    method_shift: bool
    example: Example | None


@dataclass
class Part:
    """The frames from one shift to the next."""

    start: int  # of all the frames in the log
    first: Place
    last: Place
    shift: Shift | None = None  # that began it
    earlier: Totals | None = None  # of the part before
    frames: int = 0
    totals: Totals = field(default_factory=Totals)
    evidence: Evidence = field(default_factory=Evidence)
    example: Example | None = None  # the latest, whose prompt has had the longest to settle
    method_shifts: int = 0
    first_method_shift: Place | None = None
    dense_evidence: DenseEvidence = field(default_factory=DenseEvidence)

    @property
    def change(self) -> str:
        """In words, from the part before."""
        if self.shift is None or self.earlier is None:
            return ""
        before, after = self.shift.before, self.shift.after
        if not self.shift.within_shot:
            moved = self.earlier.standard_errors_to(self.totals) > _WORDED_ERRORS
            before, after = self.earlier.mean.tolist(), np.where(moved, self.totals.mean, self.earlier.mean).tolist()
        elif self.totals.shot_frames == self.totals.frames:  # still that scene, and with the end of any fade
            after = self.totals.mean.tolist()
        at_the_shift = describe_change(self.shift.before, self.shift.after)
        return describe_change(before, after) or at_the_shift or "different in fine detail or colour"


@dataclass
class DriftLog:
    pictures: bool = False  # whether it keeps some frames, small
    frames: int = 0
    left_out: int = 0  # frames that were predicted before the log began
    shifts: int = 0
    method_shifts: int | None = None  # None for a method that counts none
    has_prompt: bool = False
    several_files: bool = False  # so a time in a video needs the video's name
    parts: list[Part] = field(default_factory=list)
    timeline: Timeline = field(default_factory=Timeline)
    times: dict[str, FrameTimes] = field(default_factory=dict)  # of "reading", "method" and "source"
    pending: list[_Sample] = field(default_factory=list)  # the latest frames, whose part is not yet certain
    thumbnail: list[float] = field(default_factory=list)

    def add(
        self,
        places: Sequence[Place],
        images: Tensor,
        predictions: Sequence[Predictions | DensePredictions],
        seconds: dict[str, float],
        *,
        prompted: Tensor | None = None,
        summary: str = "",
        method_shifts: int | None = None,
    ) -> None:
        """A batch. `method_shifts` is how many the method counted in it."""
        for name, taken in seconds.items():
            self.times.setdefault(name, FrameTimes()).add(taken, len(images))
        if method_shifts is not None:
            self.method_shifts = (self.method_shifts or 0) + method_shifts
        self.has_prompt |= prompted is not None
        self.parts = self.parts or [Part(0, places[0], places[0])]
        cuts, self.thumbnail = find_cuts(images, self.thumbnail)
        measured = [measure(image[None])[0].tolist() for image in images]  # a large batch at once takes much memory
        for row, (place, measures, predicted) in enumerate(zip(places, measured, predictions, strict=True)):
            counted, example = bool(method_shifts) and row == len(images) - 1, None
            if self.frames % MIN_FRAMES == 0:
                same = prompted is None or bool((prompted[row].cpu() - images[row]).abs().max() < 1 / 255)
                draw = _picture if self.pictures else lambda _: ""
                after = None if same or prompted is None else draw(prompted[row])
                example = Example(place, predicted, draw(images[row]), after, summary)
            self.several_files |= place.file != self.parts[0].first.file
            self.timeline.add(place, [*measures, predicted.changed, seconds["method"] / len(images)], counted)
            self.pending.append(_Sample(place, measures, cuts[row], predicted, counted, example))
            self.frames += 1
            if self.frames % MIN_FRAMES == 0:
                self._look_for_shift()
                self._settle(len(self.pending) - _MAX_PENDING)

    def finished(self) -> "DriftLog":
        """A copy with every frame in a part."""
        log = copy.deepcopy(self)
        if log.pending:
            log._look_for_shift()
            log._settle(len(log.pending))
        return log

    def _look_for_shift(self) -> None:
        rows, cuts = np.array([each.measures for each in self.pending]), np.array([each.cut for each in self.pending])
        if (shift := find_shift(self.parts[-1].totals, rows, cuts)) is None:
            return
        self._settle(shift.row)
        part, first = self.parts[-1], self.pending[0].place
        if part.shift and part.totals.frames < _FADE_FRAMES and _goes_on(part.shift, shift):
            part.shift, part.totals = Shift(0, part.shift.before, shift.after, part.shift.within_shot), Totals()
            return
        self.shifts += 1
        self.parts.append(Part(self.frames - len(self.pending), first, first, shift, part.totals))
        if len(self.parts) > MAX_PARTS:
            self.timeline.bins[self.parts.pop(1).start // self.timeline.width].unlisted_shift = True

    def _settle(self, count: int) -> None:
        """Give the oldest pending frames to the last part."""
        if count <= 0:
            return
        part, samples, self.pending = self.parts[-1], self.pending[:count], self.pending[count:]
        part.totals = part.totals.plus(np.array([s.measures for s in samples]), np.array([s.cut for s in samples]))
        part.frames, part.last = part.frames + count, samples[-1].place
        for sample in samples:
            if isinstance(sample.predictions, Predictions):
                part.evidence.add(sample.predictions)
            else:
                part.dense_evidence.add(sample.predictions)
            part.example = sample.example or part.example
            if sample.method_shift:
                part.method_shifts += 1
                part.first_method_shift = part.first_method_shift or sample.place


def _goes_on(first: Shift, second: Shift) -> bool:
    one, other = (np.subtract(shift.after, shift.before) for shift in (first, second))
    return bool(one @ other > 0.7 * np.linalg.norm(one) * np.linalg.norm(other))


def _picture(image: Tensor) -> str:
    """JPEG would hide the noise of a small picture, and PNG would make a large one heavy."""
    colours = image[:3] if len(image) >= 3 else image[:1].expand(3, -1, -1)
    picture = Image.fromarray((colours.float().clamp(0, 1) * 255).round().byte().permute(1, 2, 0).cpu().numpy())
    picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    kind, file = "png" if max(picture.size) <= 96 else "jpeg", io.BytesIO()
    picture.save(file, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
