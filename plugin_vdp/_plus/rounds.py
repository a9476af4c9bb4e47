"""A round of learning that stops when its budget is spent, and goes on with a later batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from plugin_vdp._plus.correction import Correction

Item = int | Correction  # the cost of a piece of work that comes next, or a correction that was accepted


class _Progress:
    """A generator, with what it has yielded. It cannot be copied or saved, so a copy is empty, and replays the work."""

    def __init__(self) -> None:
        self.generator: Iterator[Item] | None = None
        self.items: list[Item] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def item(self, index: int, start: Callable[[], Iterator[Item]]) -> Item | None:
        """None after the last."""
        generator, self.generator = self.generator, None  # an exception ends it, and the next call then starts anew
        if generator is None:
            generator, self.items = start(), []
        while len(self.items) <= index and (item := next(generator, None)) is not None:
            self.items.append(item)
        self.generator = generator
        return self.items[index] if index < len(self.items) else None


@dataclass(frozen=True)
class Round:
    """Its fields decide all its work, so it gives the same results whether or not that has to be replayed."""

    serials: tuple[int, ...]  # of its images
    earlier: Correction  # the domain's, when it began
    piece: int  # the most passes in one piece of work
    position: int = 0  # among the items of its generator
    next_cost: int = 0  # of the piece that it stopped at
    progress: _Progress = field(default_factory=_Progress, repr=False)

    def advanced(
        self, start: Callable[[], Iterator[Item]], correction: Correction, budget: int
    ) -> tuple["Round | None", Correction, int]:
        """The round, or None if it has ended; the domain's `correction` by then; and what is left of the budget."""
        position = self.position
        while (item := self.progress.item(position, start)) is not None:
            if isinstance(item, Correction):
                correction = item
            elif item > budget:
                return replace(self, position=position, next_cost=item), correction, budget
            else:
                budget -= item
            position += 1
        return None, correction, budget
