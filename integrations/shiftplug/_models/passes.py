"""Counts the images that pass forward and backward through a method's copies of the model."""

from collections.abc import Iterator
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


class Pass:
    """One forward pass. It counts as a backward pass too once a gradient reaches any step that is watched."""

    def __init__(self, count: PassCount, images: Tensor) -> None:
        self.count, self.waiting = count, len(images)
        count.forward += len(images)
        # A loss on inner features never reaches the output, so the other end of the pass is watched too.
        self.has_input_graph = images.grad_fn is not None
        if images.grad_fn is not None:
            images.grad_fn.register_prehook(self._reached)

    def watch(self, output: Any) -> None:
        if isinstance(output, Tensor) and output.grad_fn is not None and not self.has_input_graph:
            output.grad_fn.register_prehook(self._reached)
            _first_step(output.grad_fn).register_prehook(self._reached)

    def _reached(self, _: Any) -> None:
        self.count.backward += self.waiting
        self.waiting = 0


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


def counted_pass(images: Tensor) -> Pass | None:
    """`images` must be a tensor of this pass alone. None, unless passes are being counted."""
    count = None if torch.compiler.is_compiling() else _counting.get()
    return None if count is None else Pass(count, images)
