"""Online error: each batch is predicted once, in order, before the method learns from it."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from shiftplug._errors import ShiftplugError
from shiftplug._method import Method
from shiftplug._records import environment, plain
from shiftplug._runtime import Progress, choose_device, no_progress, seeded
from shiftplug.data._wrap import Data
from shiftplug.evaluation._memory import PeakMemory
from shiftplug.evaluation._results import Report
from shiftplug.evaluation._stream import Stream, device_of, open_stream
from shiftplug.evaluation._tally import Shifts, Tally

Watcher = Callable[[str, Tensor], None]  # a stretch's name, and a batch of it that is about to be played


def evaluate(
    method: Method,
    domains: Mapping[str, Data],
    *,
    protocol: str = "continual",
    rounds: int | None = None,
    batch_size: int | None = None,
    limit: int | None = None,
    views: int = 1,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: Progress | None = None,
) -> Report:
    """Play `domains` to `method`, which goes on from its present state and is left adapted.

    `protocol` is continual, reset, gradual, mixed, correlated or recurring; the last plays `rounds` times, or 3.
    `limit` keeps that many images of each domain, and `seed` shuffles those that need it. `batch_size` is 200
    for small images and 64 for large. Two `views` average each image's logits with those of its mirror.
    The method stays on its own device unless `device` is given.
    """
    if not (isinstance(method, torch.nn.Module) and hasattr(method, "predict")):
        raise ShiftplugError("evaluate takes a method; for a plain model, use adapt('source', model)")
    if device is not None:
        method.to(choose_device(device))
    stream = open_stream(
        method, domains, protocol=protocol, rounds=rounds, batch_size=batch_size, limit=limit, views=views, seed=seed
    )
    stream.cache(no_progress)
    return play(method, stream, progress or no_progress)


def play(method: Method, stream: Stream, progress: Progress, watcher: Watcher | None = None) -> Report:
    """`watcher` is shown the last whole batch of each stretch."""
    device, total = device_of(method), stream.batches
    protocol = stream.record() | {"earlier_batches": getattr(method, "batches", None)}
    tally, shifts, seconds = Tally(stream), Shifts(method, stream), 0.0
    with PeakMemory(device) as memory:
        for index, stretch in enumerate(stream.stretches):
            if stretch.reset:
                method.reset()
                shifts.restart()
            tally.starts.append([stretch.name, len(tally.batch_errors)])
            predictions = []
            with seeded(stream.seed, 1, index):  # a user's Dataset may draw random numbers
                for number, images in enumerate(tally.batches(stretch), start=1):
                    if watcher and number == max(len(stretch.rows) // stream.batch_size, 1):
                        watcher(stretch.name, images.to(device))
                    started = time.perf_counter()
                    scores = _scores(method, images.to(device), stream.views).cpu()
                    seconds += time.perf_counter() - started
                    if scores.isnan().any():
                        raise ShiftplugError(f"the model's output is NaN in {stretch.name!r}; check its weights")
                    predictions.append(scores.argmax(dim=1))
                    shifts.look(len(tally.batch_errors) + number - 1)
                    progress(len(tally.batch_errors) + number, total)
            tally.mark(stretch, torch.cat(predictions))

    made_by = getattr(method, "provenance", {"method": type(method).__name__})
    errors = tally.errors(range(stream.rounds))
    return Report(
        method=made_by["method"],
        mean_error=statistics.fmean(errors.values()),
        errors=errors,
        images={name: tally.played[name, 0] * stream.rounds for name in errors},
        seconds=round(seconds, 4),
        provenance=plain(made_by | {"data": tally.record(), "protocol": protocol} | environment(device)),
        peak_memory_mb=round(memory.megabytes, 1),
        round_errors=[statistics.fmean(tally.errors([index]).values()) for index in range(stream.rounds)],
        batch_errors=tally.batch_errors,
        starts=tally.starts,
        shifts=shifts.found,
    )


def read_through(stream: Stream) -> Any:
    """The record of the data that `play` would give, with no method run."""
    tally = Tally(stream)
    for index, stretch in enumerate(stream.stretches):
        with seeded(stream.seed, 1, index):
            tally.mark(stretch, torch.zeros(sum(map(len, tally.batches(stretch))), dtype=torch.long))
    return plain(tally.record())


def _scores(method: Method, images: Tensor, views: int) -> Tensor:
    """The logits. Both views are predicted by the same state, and only the plain one is learned from."""
    if views == 1:
        return method(images).detach()
    mirrored = method.predict(images.flip(3)).detach()
    return (mirrored + method(images).detach()) / 2
