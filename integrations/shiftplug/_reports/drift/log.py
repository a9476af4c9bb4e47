"""What the drift report is drawn from: a detector of shifts, and plain data that does not grow with the stream."""

import base64
import copy
import io
import math
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from shiftplug._core.errors import in_words
from shiftplug._data.frames.frame import Place
from shiftplug._data.shifts.domains import Domains
from shiftplug._data.shifts.scenes import LASTING_FRAMES
from shiftplug._data.shifts.statistics import crop_size, middle_crop

# Each is a logarithm, so that a difference is a ratio. Only the first changes when a frame is scaled.
MEASURES = ("brightness", "contrast", "noise", "sharpness", "warmth", "green", "colour")
_LEAST_CHANGES = tuple(map(math.log, (1.4, 1.5, 1.6, 1.4, 1.3, 1.2, 2.2)))  # that are worth a word

_BLACK = 1 / 255
_NOISY = 0.15  # noise, as a share of the frame's standard deviation; fine texture alone seldom reaches it
_LEAST_NOISE = 0.1  # that is worth a word, if the sharpness has stayed
# Of sharpness squared, for each unit of noise squared. Noise adds 2 to 6, impulses about 9, and edges 20 or more.
_DETAIL_OF_NOISE = 12
_NOISE_FLOOR, _SHARPNESS_FLOOR, _COLOUR_FLOOR = 0.03, 0.02, 0.01
_NOISE_EXPLAINS = 1.5  # a change of contrast, if it moved the same way and this many times as far
_GREY = 2 * _COLOUR_FLOOR
_WORDED_ERRORS = 3.0  # between different scenes, a measure is worded if it moved by this many standard errors
_NUMBERS = ("three", "four", "five", "six", "seven", "eight", "nine", "ten")

MAX_PARTS = 40  # on the page: the first, and the latest

_MAX_BINS = 480  # of the timeline
_STEPS_PER_DOUBLING = 32  # of a time, so a percentile is right to about 1%
_MAX_PENDING = 1024  # frames; a shift can be placed this far back
_EXAMPLE_EVERY = 16  # frames
_VOTERS = 5  # examples, on a part's fault: a single frame may be given to another domain
_PICTURE_SIDE = 224


def measure(images: Tensor) -> Tensor:
    """A row of `MEASURES` for each of the float images (N, C, H, W)."""
    images = F.pad(images.float().clamp(min=0), (0, max(3 - images.shape[3], 0), 0, max(3 - images.shape[2], 0)))
    images = images if images.shape[1] == 3 else images.mean(1, keepdim=True).expand(-1, 3, -1, -1)
    grey = images.mean(1)
    mean, std = grey.mean((1, 2)) + _BLACK, grey.std((1, 2)) + _BLACK / 2
    # Second differences along both axes cancel edges and slopes, and leave noise (Immerkaer, 1996).
    noise = images.diff(2, dim=2).diff(2, dim=3).abs().mean((1, 2, 3)) * math.sqrt(math.pi / 2) / 6
    bends = (grey.diff(2, dim=axis).square().mean((1, 2)).sqrt() / std + _SHARPNESS_FLOOR for axis in (1, 2))
    red, green, blue = (images.mean((2, 3)) + _BLACK).unbind(1)
    colour = (images - grey[:, None]).abs().mean((1, 2, 3)) / mean
    ratios = [mean, std / mean, noise / std + _NOISE_FLOOR, torch.minimum(*bends)]
    return torch.stack([*ratios, red / blue, green / (red * blue).sqrt(), colour + _COLOUR_FLOOR], dim=1).log()


def describe_change(before: Sequence[float], after: Sequence[float], worded: Collection[str] = MEASURES) -> str:
    """From one row of measures to another, such as "three times darker, and noisy"; or "" if they are alike."""
    old, new = (dict(zip(MEASURES, row, strict=True)) for row in (before, after))
    steps = ((name, new[name] - old[name], least) for name, least in zip(MEASURES, _LEAST_CHANGES, strict=True))
    change = {name: step for name, step, least in steps if abs(step) >= least and name in worded}
    phrases = []
    if step := change.get("brightness"):
        times = _times(math.exp(abs(step)))
        words = ("twice as bright", "half as bright") if times == "twice" else (f"{times} brighter", f"{times} darker")
        phrases.append(words[step < 0])
    if (step := change.get("contrast", 0)) and change.get("noise", 0) / step < _NOISE_EXPLAINS:
        phrases.append("higher in contrast" if step > 0 else "lower in contrast")
    return in_words(phrases + _detail(change, old, new) + _colour(change, old, new), ", and ")


def _times(ratio: float) -> str:
    if ratio < 2.5:
        return "twice" if abs(ratio - 2) < 0.15 else f"{ratio:.1f} times"
    return f"{_NUMBERS[round(ratio + 1e-9) - 3]} times" if ratio < 10.5 else "over ten times"


def _detail(change: dict[str, float], old: dict[str, float], new: dict[str, float]) -> list[str]:
    """Noise is fine detail too, so it is asked first whether noise explains the change."""
    before, after = (math.exp(row["noise"]) - _NOISE_FLOOR for row in (old, new))
    detail = (math.exp(new["sharpness"]) - _SHARPNESS_FLOOR) ** 2 - (math.exp(old["sharpness"]) - _SHARPNESS_FLOOR) ** 2
    ratio = detail / (after**2 - before**2) if after**2 != before**2 else math.inf
    is_plain = "noise" in change and max(before, after) > _LEAST_NOISE
    if ratio < _DETAIL_OF_NOISE and (is_plain or ("sharpness" in change and ratio > 0)):
        return ["less noisy" if after < before else "noisier" if before > _NOISY else "noisy"]
    return ["sharper" if change["sharpness"] > 0 else "blurred"] if "sharpness" in change else []


def _colour(change: dict[str, float], old: dict[str, float], new: dict[str, float]) -> list[str]:
    was_grey, is_grey = (math.exp(row["colour"]) < _GREY for row in (old, new))
    if "colour" in change and was_grey != is_grey:
        return ["without colour" if is_grey else "in colour"]
    if "warmth" in change:
        return ["redder" if change["warmth"] > 0 else "bluer"]
    if "green" in change:
        return ["greener" if change["green"] > 0 else "more purple"]
    if "colour" in change and not change.keys() & {"noise", "contrast"}:
        return ["stronger in colour" if change["colour"] > 0 else "paler"]
    return []


@dataclass
class Totals:
    """Of the measures of some frames. A scene is one image's worth of evidence, however long it lasts."""

    frames: int = 0
    scenes: int = 0
    sums: list[float] = field(default_factory=lambda: [0.0] * len(MEASURES))
    squares: list[float] = field(default_factory=lambda: [0.0] * len(MEASURES))

    def add(self, measures: Sequence[float], cut: bool) -> None:
        self.frames, self.scenes = self.frames + 1, max(self.scenes + cut, 1)
        self.sums = [total + value for total, value in zip(self.sums, measures, strict=True)]
        self.squares = [total + value**2 for total, value in zip(self.squares, measures, strict=True)]

    @property
    def mean(self) -> list[float]:
        return [total / self.frames for total in self.sums]

    def change_to(self, later: "Totals") -> str:
        """In words, without what a change of subject could explain."""
        before, after = np.array(self.mean), np.array(later.mean)
        variance = (np.array(self.squares) / self.frames - before**2) * (1 / self.scenes + 1 / later.scenes)
        moved = (after - before) ** 2 > _WORDED_ERRORS**2 * variance
        return describe_change(self.mean, later.mean, [*compress(MEASURES, moved)])


@dataclass
class Watch:
    """The detector of shifts that the log reads: the method's own if it has one, so that the two agree."""

    domains: Domains = field(default_factory=Domains.empty)  # for a method that has none
    shape: list[int] = field(default_factory=list)  # that every frame is brought to for it

    def observe(self, method: nn.Module, shifts_before: int | None, images: Tensor, dense: bool) -> tuple[Domains, int]:
        """The detector after a batch that `method` has adapted to, and the shifts that it counted.

        `shifts_before` is the method's attribute `shifts` before the batch, if it has one.
        """
        if isinstance(domains := getattr(method, "domains", None), Domains) and shifts_before is not None:
            return domains, max(cast(int, method.shifts) - shifts_before, 0)
        self.shape = self.shape or [images.shape[1], *crop_size(images.shape[2:], dense)]
        if images.shape[1] != self.shape[0]:
            images = images.mean(1, keepdim=True).expand(-1, self.shape[0], -1, -1)
        before = self.domains.shifts
        self.domains = self.domains.observe(middle_crop(images, self.shape[1:]), dense=dense)[0]
        return self.domains, self.domains.shifts - before

    def as_tensors(self) -> dict[str, Tensor]:
        return self.domains.as_tensors() | {"shape": torch.tensor(self.shape)} if self.shape else {}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Watch":
        return cls(Domains.from_tensors(tensors), tensors["shape"].tolist()) if tensors else cls()


@dataclass(frozen=True)
class Predictions:
    """For one frame, with the method and with the model alone."""

    words: str  # a class; or for a mask or boxes, such as "road 40%, sky 20%"
    source_words: str
    changed: float  # the fraction of the pixels or the boxes; for a class, 0 or 1


@dataclass
class Bin:
    first: Place
    frames: int
    sums: list[float]
    unlisted_shift: bool = False  # one whose part the page has no room for


@dataclass
class Timeline:
    width: int = 1  # frames in a bin; it doubles whenever the bins run out
    bins: list[Bin] = field(default_factory=list)

    def add(self, place: Place, values: Sequence[float]) -> None:
        if len(self.bins) == _MAX_BINS and self.bins[-1].frames == self.width:
            self.bins, self.width = list(map(_joined, self.bins[::2], self.bins[1::2])), 2 * self.width
        new = Bin(place, 1, list(values))
        self.bins.append(_joined(self.bins.pop(), new) if self.bins and self.bins[-1].frames < self.width else new)


def _joined(one: Bin, other: Bin) -> Bin:
    sums = [a + b for a, b in zip(one.sums, other.sums, strict=True)]
    return Bin(one.first, one.frames + other.frames, sums, one.unlisted_shift or other.unlisted_shift)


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
    predictions: Predictions
    plain: str
    prompted: str | None  # None if the prompt left it alone, or if there is no prompt
    summary: str  # the method's own words
    fault: str = ""  # the method's estimate, from the clean images


@dataclass
class _Sample:
    place: Place
    measures: list[float]
    cut: bool  # it begins a scene
    changed: float
    example: Example | None


@dataclass
class Part:
    """The frames from one shift to the next."""

    start: int  # of all the frames in the log
    first: Place
    last: Place
    earlier: Totals | None = None  # of the part before
    frame_before: list[float] | None = None  # the measures of its last frame
    totals: Totals = field(default_factory=Totals)
    changed: float = 0.0  # the sum over its frames
    example: Example | None = None  # the latest, whose prompt has had the longest to settle
    faults: list[str] = field(default_factory=list)  # of the latest examples, newest first

    @property
    def change(self) -> str:
        """In words: the method's estimate of the fault, or else the change from the part before.

        A change within one scene may be small beside those between scenes.
        """
        if self.faults and (fault := statistics.mode(self.faults)):
            return f"{fault}, compared with the clean images"
        if self.earlier is None:
            return ""
        words = self.earlier.change_to(self.totals)
        if not words and self.totals.scenes == 1 and self.frame_before:
            words = describe_change(self.frame_before, self.totals.mean)
        return words or "different in fine detail or colour"


@dataclass
class DriftLog:
    pictures: bool = False  # whether it keeps some frames, small
    frames: int = 0
    left_out: int = 0  # frames that were predicted before the log began
    shifts: int = 0
    has_prompt: bool = False
    several_files: bool = False  # so a time in a video needs the video's name
    parts: list[Part] = field(default_factory=list)
    timeline: Timeline = field(default_factory=Timeline)
    times: dict[str, FrameTimes] = field(default_factory=dict)  # of "reading", "method" and "source"
    pending: list[_Sample] = field(default_factory=list)  # the latest frames, whose part is not yet certain

    def add(
        self,
        places: Sequence[Place],
        images: Tensor,
        predictions: Sequence[Predictions],
        seconds: dict[str, float],
        domains: Domains,
        shifts: int,
        inspect: Callable[[Tensor], Mapping[str, Any]],
    ) -> None:
        """A batch. `domains` is the detector after it, and `shifts` how many that counted in it.

        `inspect` is the method's. It is called only for the frames that are kept as examples.
        """
        for name, taken in seconds.items():
            self.times.setdefault(name, FrameTimes()).add(taken, len(images))
        self.parts = self.parts or [Part(0, places[0], places[0])]
        for place, image, predicted in zip(places, images, predictions, strict=True):
            measures = measure(image[None])[0].tolist()  # a large batch at once takes much memory
            example = None
            if self.frames % _EXAMPLE_EVERY == 0:
                example = self._example(place, image, predicted, inspect(image[None]))
            self.several_files |= place.file != self.parts[0].first.file
            self.timeline.add(place, [*measures, predicted.changed, seconds["method"] / len(images)])
            self.pending.append(_Sample(place, measures, False, predicted.changed, example))
            self.frames += 1

        ages = domains.frames - domains.frame_indices[domains.serials >= 0]
        for age in ages[ages <= min(len(images) + LASTING_FRAMES, len(self.pending))].tolist():
            self.pending[-age].cut = True
        for start in domains.shift_starts[-shifts:].tolist() if shifts else ():
            if domains.frames - start < self.frames:  # or else it lies between an earlier run and this one
                self._begin_part(domains.frames - start)
        self._settle(len(self.pending) - _MAX_PENDING)

    def finished(self) -> "DriftLog":
        """A copy with every frame in a part."""
        log = copy.deepcopy(self)
        log._settle(len(log.pending))
        return log

    def _example(self, place: Place, image: Tensor, predicted: Predictions, details: Mapping[str, Any]) -> Example:
        draw, after = _picture if self.pictures else lambda _: "", None
        if (prompted := details.get("prompted")) is not None:
            self.has_prompt = True
            if (prompted[0].cpu() - image).abs().max() >= 1 / 255:
                after = draw(prompted[0])
        summary, fault = (str(details.get(key) or "") for key in ("summary", "fault"))
        return Example(place, predicted, draw(image), after, summary, fault)

    def _begin_part(self, frames: int) -> None:
        """Of the latest `frames`, or of as many as can still be moved."""
        if (count := max(len(self.pending) - frames, 1)) == len(self.pending):
            return
        before, first = self.pending[count - 1].measures, self.pending[count].place
        self._settle(count)
        self.shifts += 1
        self.parts.append(Part(self.frames - len(self.pending), first, first, self.parts[-1].totals, before))
        if len(self.parts) > MAX_PARTS:
            self.timeline.bins[self.parts.pop(1).start // self.timeline.width].unlisted_shift = True

    def _settle(self, count: int) -> None:
        """Give the oldest pending frames to the last part."""
        if count <= 0:
            return
        part, samples, self.pending = self.parts[-1], self.pending[:count], self.pending[count:]
        for sample in samples:
            part.totals.add(sample.measures, sample.cut)
            part.changed += sample.changed
            part.last, part.example = sample.place, sample.example or part.example
            if sample.example:
                part.faults = [sample.example.fault, *part.faults][:_VOTERS]


def _picture(image: Tensor) -> str:
    """JPEG would hide the noise of a small picture, and PNG would make a large one heavy."""
    colours = image[:3] if len(image) >= 3 else image[:1].expand(3, -1, -1)
    picture = Image.fromarray((colours.float().clamp(0, 1) * 255).round().byte().permute(1, 2, 0).cpu().numpy())
    picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    kind, file = "png" if max(picture.size) <= 96 else "jpeg", io.BytesIO()
    picture.save(file, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
