"""A round of learning that stops when its budget is spent, and goes on with a later batch.

The work is a generator. It yields the cost of each piece before it does it, and each correction that it accepts.
"""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from plugin_vdp._plus.correction import Correction

T = TypeVar("T")
Item = int | Correction
Work = Generator[Item, None, T]  # a cost is in passes of one image through the model


def finished(work: Work[T]) -> T:
    """Its result, with no budget."""
    try:
        while True:
            next(work)
    except StopIteration as end:
        return end.value


class _Progress:
    """A generator, with what it has yielded. It cannot be copied or saved, so a copy is empty, and replays the work."""

    def __init__(self) -> None:
        self.generator: Iterator[Item] | None = None
        self.items: list[Item] = []
        self.place: object = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def item(self, index: int, start: Callable[[], Iterator[Item]], place: object) -> Item | None:
        """None after the last."""
        generator, self.generator = self.generator, None  # an exception ends it, and the next call then starts anew
        if generator is None or place != self.place:
            generator, self.items, self.place = start(), [], place
        while len(self.items) <= index and (item := next(generator, None)) is not None:
            self.items.append(item)
        self.generator = generator
        return self.items[index] if index < len(self.items) else None


@dataclass(frozen=True)
class Round:
    """Its work is deterministic, so it gives the same results whether or not that has to be replayed."""

    serials: tuple[int, ...]  # of its images
    earlier: Correction  # the domain's, when it began
    piece: int  # the most passes in one piece of work
    position: int = 0  # among the items of its generator
    next_cost: int = 0  # of the piece that it stopped at
    progress: _Progress = field(default_factory=_Progress, repr=False)

    def advanced(
        self, start: Callable[[], Iterator[Item]], budget: int, place: object
    ) -> tuple["Round | None", Correction | None, int]:
        """The round, or None if it has ended; the latest correction that it accepted; and the rest of the budget.

        `start` makes the generator. `place` is the model's device and precision: if it changes, the work is replayed.
        """
        position, rest = self.position, None
        while (item := self.progress.item(position, start, place)) is not None:
            cost = 0 if isinstance(item, Correction) else item
            if cost > budget:
                rest = replace(self, position=position, next_cost=cost)
                break
            position, budget = position + 1, budget - cost
        accepted = (item for item in reversed(self.progress.items[:position]) if isinstance(item, Correction))
        return rest, next(accepted, None), budget
