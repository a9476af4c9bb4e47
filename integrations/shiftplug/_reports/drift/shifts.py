"""Finds the frame at which the input changed, from image statistics alone, and describes the change in words."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

# Each is a logarithm, so that a difference is a ratio. Only the first changes when a frame is scaled.
MEASURES = ("brightness", "contrast", "noise", "sharpness", "warmth", "green", "colour")
USUAL_STDS = (0.33, 0.42, 0.45, 0.45, 0.4, 0.17, 0.7)  # between photographs of different things
LEAST_CHANGES = tuple(map(math.log, (1.4, 1.5, 1.6, 1.4, 1.3, 1.2, 2.2)))  # that are worth a word

_BLACK = 1 / 255
_NOISY = 0.15  # noise, as a share of the frame's standard deviation; fine texture alone seldom reaches it
_NOISE_FLOOR, _COLOUR_FLOOR = 0.03, 0.01
_NOISE_EXPLAINS = 1.5  # a change of contrast, if it moved the same way and this many times as far
_GREY = 2 * _COLOUR_FLOOR
_NUMBERS = ("three", "four", "five", "six", "seven", "eight", "nine", "ten")


def measure(images: Tensor) -> Tensor:
    """A row of `MEASURES` for each of the float images (N, C, H, W)."""
    images = F.pad(images.float().clamp(min=0), (0, max(3 - images.shape[3], 0), 0, max(3 - images.shape[2], 0)))
    images = images if images.shape[1] == 3 else images.mean(1, keepdim=True).expand(-1, 3, -1, -1)
    grey = images.mean(1)
    mean, std = grey.mean((1, 2)) + _BLACK, grey.std((1, 2)) + _BLACK / 2
    # Second differences along both axes cancel edges and slopes, and leave noise (Immerkaer, 1996).
    noise = images.diff(2, dim=2).diff(2, dim=3).abs().mean((1, 2, 3)) * math.sqrt(math.pi / 2) / 6
    bends = (grey.diff(2, dim=axis).square().mean((1, 2)).sqrt() / std + 0.02 for axis in (1, 2))
    red, green, blue = (images.mean((2, 3)) + _BLACK).unbind(1)
    colour = (images - grey[:, None]).abs().mean((1, 2, 3)) / mean
    ratios = [mean, std / mean, noise / std + _NOISE_FLOOR, torch.minimum(*bends)]
    return torch.stack([*ratios, red / blue, green / (red * blue).sqrt(), colour + _COLOUR_FLOOR], dim=1).log()


def describe_change(before: Sequence[float], after: Sequence[float]) -> str:
    """From one row of measures to another, such as "three times darker, and noisy"; or "" if they are alike."""
    old, new = (dict(zip(MEASURES, row, strict=True)) for row in (before, after))
    steps = ((name, new[name] - old[name], least) for name, least in zip(MEASURES, LEAST_CHANGES, strict=True))
    change = {name: step for name, step, least in steps if abs(step) >= least}
    phrases = [*_light(change), *_detail(change, old, new), *_colour(change, old, new)]
    return ", and ".join(filter(None, [", ".join(phrases[:-1]), *phrases[-1:]]))


def _light(change: dict[str, float]) -> list[str]:
    phrases = []
    if step := change.get("brightness"):
        times = _times(math.exp(abs(step)))
        words = ("twice as bright", "half as bright") if times == "twice" else (f"{times} brighter", f"{times} darker")
        phrases.append(words[step < 0])
    if (step := change.get("contrast", 0)) and change.get("noise", 0) / step < _NOISE_EXPLAINS:
        phrases.append("higher in contrast" if step > 0 else "lower in contrast")
    return phrases


def _times(ratio: float) -> str:
    if ratio < 2.5:
        return "twice" if abs(ratio - 2) < 0.15 else f"{ratio:.1f} times"
    return f"{_NUMBERS[round(ratio + 1e-9) - 3]} times" if ratio < 10.5 else "over ten times"


def _detail(change: dict[str, float], old: dict[str, float], new: dict[str, float]) -> list[str]:
    """Noise is fine detail too, so it is asked about first."""
    was_noisy, is_noisy = (math.exp(row["noise"]) - _NOISE_FLOOR > _NOISY for row in (old, new))
    if change.get("noise", 0) > 0 and is_noisy:
        return ["noisier" if was_noisy else "noisy"]
    if change.get("noise", 0) < 0 and was_noisy:
        return ["less noisy"]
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


MIN_FRAMES = 16  # that a change must last

_SAME_SHOT = 0.7  # the least correlation between the thumbnails of one frame and the next
_ROW_MEANS = 0.7  # how much of them is removed: a bright sky makes any two photographs alike
_FLAT = 1e-3  # a thumbnail with less contrast than this is like any other such one
_STANDARD_ERRORS = 4.0  # that a change needs
_EXTRA_ERRORS = 3.0  # on top of those, divided by the number of shots: odd scenes are common
_CLIP_STDS = 3.5  # usual standard deviations that one scene counts for at most: photographs have heavy tails
_MIN_ODD_SCENE_FRAMES = 250  # that a change must last if it is one odd scene
_BLANK_CHANGE = math.log(25)  # in brightness, as under a lens cap

Rows = NDArray[np.float64]


def find_cuts(images: Tensor, last: Sequence[float]) -> tuple[list[bool], list[float]]:
    """Whether each image shows something else than the one before, and the thumbnail to give as `last` next time."""
    small = F.adaptive_avg_pool2d(images.float().mean(1).cpu(), 8)  # MPS needs sides that 8 divides
    small = (small - _ROW_MEANS * small.mean(2, keepdim=True)).flatten(1)
    thumbnails = F.normalize(F.pad(small - small.mean(1, keepdim=True), (0, 1), value=_FLAT))
    earlier = thumbnails.roll(1, 0)
    earlier[0] = thumbnails.new_tensor(last or 0)
    return ((thumbnails * earlier).sum(1) < _SAME_SHOT).tolist(), thumbnails[-1].tolist()


def _zeros() -> list[float]:
    return [0.0] * len(MEASURES)


@dataclass
class Totals:
    """Of the measures of some frames. A shot is the frames between two cuts, and is one image's worth of evidence."""

    frames: int = 0
    sums: list[float] = field(default_factory=_zeros)
    squares: list[float] = field(default_factory=_zeros)
    squared_lengths: int = 0  # of the shots
    shot_frames: int = 0  # of the last shot
    shot_sums: list[float] = field(default_factory=_zeros)

    def plus(self, rows: Rows, cuts: NDArray[np.bool_]) -> "Totals":
        if not len(rows):
            return copy.copy(self)
        lengths = np.bincount(cuts.cumsum())
        last = rows[-lengths[-1] :].sum(0) + (0 if cuts.any() else np.array(self.shot_sums))
        lengths[0] += self.shot_frames
        return Totals(
            self.frames + len(rows),
            (self.sums + rows.sum(0)).tolist(),
            (self.squares + np.square(rows).sum(0)).tolist(),
            self.squared_lengths - self.shot_frames**2 + int(np.square(lengths).sum()),
            int(lengths[-1]),
            last.tolist(),
        )

    @property
    def mean(self) -> Rows:
        return np.array(self.sums) / self.frames

    @property
    def shots(self) -> float:
        """As many shots of equal length would tell the mean as well."""
        return self.frames**2 / self.squared_lengths

    def standard_errors_to(self, other: "Totals") -> Rows:
        std = np.sqrt(np.maximum(np.array(self.squares) / self.frames - self.mean**2, np.square(USUAL_STDS)))
        return np.abs(other.mean - self.mean) / (std * math.sqrt(1 / self.shots + 1 / other.shots))


@dataclass(frozen=True)
class Shift:
    row: int  # the first after the change
    before: list[float]
    after: list[float]
    within_shot: bool  # so the scene is the same, and the change is exactly that from `before` to `after`


def find_shift(earlier: Totals, rows: Rows, cuts: NDArray[np.bool_]) -> Shift | None:
    """Among `rows`, which follow the frames of `earlier`."""
    return _within_shot(earlier, rows, cuts) or _across_shots(earlier, rows, cuts)


def _within_shot(earlier: Totals, rows: Rows, cuts: NDArray[np.bool_]) -> Shift | None:
    """While the camera shows one thing, any change that is worth a word is a shift."""
    start = int(np.flatnonzero(cuts)[-1]) if cuts.any() else 0
    frames, sums = (0, _zeros()) if cuts.any() else (earlier.shot_frames, earlier.shot_sums)
    found = _best_split(frames, sums, rows[start:])
    return found and Shift(start + found.row, found.before, found.after, within_shot=True)


def _across_shots(earlier: Totals, rows: Rows, cuts: NDArray[np.bool_]) -> Shift | None:
    """Otherwise it must be more than a change of subject could explain. One odd scene must last, or be blank."""
    centre = earlier.mean if earlier.frames > len(rows) // 2 else np.median(rows[: len(rows) // 2 + 1], axis=0)
    reach = _CLIP_STDS * np.array(USUAL_STDS)
    if found := _significant_split(earlier, rows.clip(centre - reach, centre + reach), cuts):
        before = earlier.plus(rows[: found.row], cuts[: found.row]).mean
        return Shift(found.row, before.tolist(), rows[found.row :].mean(0).tolist(), within_shot=False)
    found = _significant_split(earlier, rows, cuts)
    if found and (
        len(rows) - found.row >= _MIN_ODD_SCENE_FRAMES or abs(found.after[0] - found.before[0]) > _BLANK_CHANGE
    ):
        return found
    return None


def _significant_split(earlier: Totals, rows: Rows, cuts: NDArray[np.bool_]) -> Shift | None:
    if (found := _best_split(earlier.frames, earlier.sums, rows)) is None:
        return None
    before = earlier.plus(rows[: found.row], cuts[: found.row])
    after = Totals().plus(rows[found.row :], cuts[found.row :])
    needed = _STANDARD_ERRORS + _EXTRA_ERRORS / min(before.shots, after.shots)
    moved = (np.abs(after.mean - before.mean) >= LEAST_CHANGES) & (before.standard_errors_to(after) > needed)
    if not moved.any():
        return None
    placed = _best_split(earlier.frames, (earlier.sums * moved).tolist(), rows * moved)  # the others would only blur it
    return placed and replace(found, row=placed.row)


def _best_split(frames: int, sums: Sequence[float], rows: Rows) -> Shift | None:
    """The split that leaves the least squared error, if its change is large and has lasted. `frames` come first."""
    if len(rows) < MIN_FRAMES:
        return None
    ahead = rows[::-1].cumsum(0)[::-1]
    after_count, before_count = np.arange(len(rows), 0, -1), frames + np.arange(len(rows))
    before, after = (np.array(sums) + ahead[0] - ahead) / before_count.clip(1)[:, None], ahead / after_count[:, None]
    row = int((np.square((after - before) / USUAL_STDS).sum(1) * before_count * after_count).argmax())
    if min(before_count[row], after_count[row]) < MIN_FRAMES or (np.abs(after - before)[row] < LEAST_CHANGES).all():
        return None
    return Shift(row, before[row].tolist(), after[row].tolist(), within_shot=False)
