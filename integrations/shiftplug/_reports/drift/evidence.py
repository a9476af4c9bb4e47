"""Label-free evidence that adapting helps: predictions are more confident, and agree more on two views of a frame.

`benchmarks/label_free_evidence.py` compares it with others, sets `MARGIN`, and measures `RELIABILITY`.
"""

from dataclasses import dataclass, field
from typing import Literal

import torch.nn.functional as F
from torch import Tensor

Verdict = Literal["helps", "harms", "unclear", "unchanged", "too little"]

MARGIN = 0.02
RELIABILITY = (
    "In 58 trials on labelled streams, “probably helps” was right in 12 of 12, and “probably does harm” in 16 of 18. "
    "The other 28 got no clear sign: adapting helped in 16 of those, and did harm in 12, once by 45 points of error."
)

_MIN_FRAMES, _MIN_SHOTS = 64, 8  # the benchmark's shortest streams have 96 frames, and 16 scenes
_FEW_CHANGED = 0.01


def second_view(images: Tensor) -> Tensor:
    """Mirrored, and a little enlarged. Interpolating would also smooth noise, which is the method's job."""
    height, width = images.shape[2:]
    top, left = height // 16, width // 16
    cropped = images[:, :, top : height - top, left : width - left].flip(3)
    return F.interpolate(cropped, (height, width), mode="nearest-exact")


def joint_rise(confidence: float, kappa: float) -> float:
    """The lesser of two changes, or 0 if they point different ways. Each alone misleads where the other does not."""
    return min(confidence, kappa, key=abs) if confidence * kappa > 0 else 0.0


@dataclass(frozen=True)
class Predictions:
    """For one frame, and to its second view."""

    label: int
    source_label: int
    view_label: int
    source_view_label: int
    confidence: float
    source_confidence: float

    @property
    def changed(self) -> bool:
        return self.label != self.source_label


@dataclass(frozen=True)
class DensePredictions:
    """For one frame, as a mask or as boxes."""

    words: str  # such as "road 40%, sky 20%"
    source_words: str
    changed: float  # the share of the pixels or the boxes
    uncertainty: float
    source_uncertainty: float


@dataclass
class DenseEvidence:
    """Means over the frames. They give no verdict, since none has been tried against labels."""

    frames: int = 0
    changed: float = 0.0
    uncertainty: float = 0.0
    source_uncertainty: float = 0.0

    def add(self, predictions: DensePredictions) -> None:
        self.frames += 1
        self.changed += (predictions.changed - self.changed) / self.frames
        self.uncertainty += (predictions.uncertainty - self.uncertainty) / self.frames
        self.source_uncertainty += (predictions.source_uncertainty - self.source_uncertainty) / self.frames


@dataclass
class Agreement:
    agreed: int = 0
    first: dict[int, int] = field(default_factory=dict)  # how often each class was predicted
    second: dict[int, int] = field(default_factory=dict)

    def add(self, first: int, second: int) -> None:
        self.agreed += first == second
        self.first[first], self.second[second] = self.first.get(first, 0) + 1, self.second.get(second, 0) + 1

    @property
    def kappa(self) -> float:
        """Cohen's: 1 if the two always agree, and 0 if no more often than by chance, as a constant prediction does."""
        frames = sum(self.first.values())
        chance = sum(count * self.second.get(label, 0) for label, count in self.first.items()) / frames**2
        return (self.agreed / frames - chance) / (1 - chance) if chance < 1 else 0.0


@dataclass
class Evidence:
    frames: int = 0
    changed: int = 0  # predictions that differ from the untouched model's
    method: Agreement = field(default_factory=Agreement)
    source: Agreement = field(default_factory=Agreement)
    confidence: float = 0.0  # the mean
    source_confidence: float = 0.0

    def add(self, predictions: Predictions) -> None:
        self.frames, self.changed = self.frames + 1, self.changed + predictions.changed
        self.confidence += (predictions.confidence - self.confidence) / self.frames
        self.source_confidence += (predictions.source_confidence - self.source_confidence) / self.frames
        self.method.add(predictions.label, predictions.view_label)
        self.source.add(predictions.source_label, predictions.source_view_label)

    def verdict(self, shots: float) -> Verdict:
        """`shots` is how many different things the frames show."""
        if self.changed <= _FEW_CHANGED * self.frames:
            return "unchanged"
        if self.frames < _MIN_FRAMES or shots < _MIN_SHOTS:
            return "too little"
        gain = joint_rise(self.confidence - self.source_confidence, self.method.kappa - self.source.kappa)
        return "helps" if gain >= MARGIN else "harms" if gain <= -MARGIN else "unclear"
