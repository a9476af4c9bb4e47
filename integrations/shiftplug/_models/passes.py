"""Counts the images that pass forward and backward through a method's copies of the model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_counting: ContextVar["PassCount | None"] = ContextVar("counting", default=None)


@dataclass
class PassCount:
    forward: int = 0
    backward: int = 0


def counted_pass(run: Callable[[Tensor], Any], images: Tensor) -> Any:
    """`run(images)`, which is a backward pass too once a gradient reaches it. `images` must be of this pass alone."""
    if torch.compiler.is_compiling() or (count := _counting.get()) is None:
        return run(images)
    waiting, first = len(images), images.grad_fn
    count.forward += waiting

    def reached(_: Any) -> None:
        nonlocal waiting
        count.backward += waiting
        waiting = 0

    output = run(images)
    if first is not None:
        first.register_prehook(reached)
    elif isinstance(output, Tensor) and output.grad_fn is not None:
        output.grad_fn.register_prehook(reached)
        _first_step(output.grad_fn).register_prehook(reached)  # a loss on inner features never reaches the output
    return output


def _first_step(step: Any) -> Any:
    """The earliest operation on the way to `step`. Those without inputs are weights, which other passes share."""
    while earlier := [each for each, _ in step.next_functions if each is not None and each.next_functions]:
        step = earlier[0]
    return step


@contextmanager
def counting_passes(count: PassCount | None) -> Iterator[None]:
    """Add this thread's passes to `count`; or, with None, to no count."""
    token = _counting.set(count)
    try:
        yield
    finally:
        _counting.reset(token)
