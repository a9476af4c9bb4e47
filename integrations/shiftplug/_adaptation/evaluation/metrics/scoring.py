"""What the scoring of a task says."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from shiftplug._data.image_set import ImageSet


@dataclass(frozen=True)
class ClassMap:
    names: dict[int, str]  # of the data's classes, all different. Masks in which 0 is unlabelled have none for it.
    outputs: dict[int, int]  # the class of each output that has one

    def record(self) -> list[list[int]] | None:
        """None if each output is the class of its own number."""
        is_plain = self.outputs == {label: label for label in self.names}
        return None if is_plain else [list(pair) for pair in self.outputs.items()]


@dataclass(frozen=True)
class Figures:
    """In percent, and None where undefined."""

    overall: dict[str, float | None]  # the main metric first
    by_class: dict[str, dict[str, float | None]]


@dataclass(frozen=True)
class Scoring(ABC):
    """Of one domain. A frame's tally is the little that must be kept of it to score any set of frames.

    Tallies are plain lists: small tensors that outlive their frames split the heap, which grows by megabytes a frame.
    """

    packages: ClassVar[tuple[str, ...]]  # that it imports
    unit: ClassVar[str]  # what the data must have one of

    class_map: ClassMap

    @abstractmethod
    def prediction(self, answer: Any, played_size: Sequence[int], target: Any) -> Any:
        """One frame's answer in the data's classes, at the size of its file, and on the CPU."""

    @abstractmethod
    def tally(self, prediction: Any, target: Any) -> Any: ...

    @abstractmethod
    def figures(self, tallies: Sequence[Any]) -> Figures: ...

    def main(self, tallies: Sequence[Any]) -> float | None:
        return next(iter(self.figures(tallies).overall.values()))

    @abstractmethod
    def is_labelled(self, target: Any) -> bool:
        """Whether it has anything to score."""

    @abstractmethod
    def content(self, target: Any) -> bytes:
        """For the data's hash."""


def target_of(data: ImageSet, row: int) -> Any:
    assert data.annotations is not None
    return data.annotations.target(row)


def percent(share: Tensor) -> float | None:
    return None if share.isnan() else 100 * float(share)
