"""One frame of a stream, which is known by its place before it is decoded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from torch import Tensor

from shiftplug._core.errors import ShiftplugError


class UnreadableFrame(ShiftplugError):
    """The stream goes on without it."""


@dataclass(frozen=True)
class Place:
    file: str | None  # None for an image that came from memory
    number: int  # from 0, in its video, its folder or its iterable
    seconds: float | None = None  # from the start of its video


@dataclass(frozen=True)
class Frame:
    place: Place
    read: Callable[[], Tensor]  # float CHW at the model's size; it may raise UnreadableFrame
    ends_batch: bool | None = None  # None unless it came in a batch


def unreadable(file: str | None, number: int, why: str) -> Frame:
    def read() -> NoReturn:
        raise UnreadableFrame(why)

    return Frame(Place(file, number), read)
