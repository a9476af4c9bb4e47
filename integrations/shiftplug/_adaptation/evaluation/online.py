"""Online error: each batch is predicted once, in order, before the method learns from it."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from shiftplug._adaptation.evaluation.class_subset import KeepClasses
from shiftplug._adaptation.evaluation.counters import ErrorCounter, ShiftTracker
from shiftplug._adaptation.evaluation.peak_memory import PeakMemory
from shiftplug._adaptation.evaluation.stream import Stream, device_of, open_stream
from shiftplug._adaptation.method import Method, class_scores
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.random_state import seeded
from shiftplug._core.records import environment, json_safe
from shiftplug._core.runtime import Progress, choose_device, explain_out_of_memory, no_progress
from shiftplug._data.datasets import Data
from shiftplug._reports.records import batch_times
from shiftplug._reports.results import Report

Watcher = Callable[[str, Tensor], None]  # a segment's name, and a batch of it that is about to be played


def evaluate(
    method: Method,
    domains: Mapping[str, Data],
    *,
    protocol: str = "continual",
    rounds: int | None = None,
    batch_size: int | None = None,
    limit: int | None = None,
    keep_classes: KeepClasses | None = None,
    score_on: str | None = None,
    views: int = 1,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: Progress | None = None,
) -> Report:
    """Play a stream to a method, and measure its online error: each batch is predicted before it is learned from.

    The method goes on from its present state, and is left adapted. It never sees the labels.

    Args:
        method: What `adapt` returned.
        domains: The stream in order, as `load_domains` gives it: a Dataset, or `(images, labels)`, for each name.
        protocol: The order of play: continual, reset, gradual, mixed, correlated, recurring, video (never
            shuffled), drift (each domain turns gradually into the next) or few-classes.
        rounds: How often "recurring" plays the stream. Left out, 3.
        batch_size: Left out, 200 for small images and 64 for large.
        limit: The most images to play of each domain, counted after `keep_classes`.
        keep_classes: Play only some classes, under any protocol: a number of them to draw, or a list of their names or
            labels. Left out, "few-classes" draws a tenth of them, and at least two.
        score_on: For data that has only some of the model's classes: "present" chooses each prediction among those,
            as ImageNet-R is scored, and "all" among all outputs. Left out, "all", with a warning for named classes.
        views: 2 averages each image's logits with those of its mirror image.
        seed: Shuffles folders, and arrays that are sorted by class. It also draws the classes to keep.
        device: Where to move the method. Left out, it stays where it is.
        progress: Called with the batches done and the batches in all.

    Returns:
        A `Report`, with the error in percent on each domain.

    Example:
        >>> domains = {"day": (images, labels), "night": (0.3 * images, labels)}
        >>> report = shiftplug.evaluate(shiftplug.adapt("norm", model), domains, batch_size=6)
        >>> list(report.errors), len(report.batch_errors)
        (['day', 'night'], 4)
    """
    if not (isinstance(method, torch.nn.Module) and hasattr(method, "predict")):
        raise ShiftplugError("evaluate takes a method; for a plain model, use adapt('source', model)")
    if device is not None:
        method.to(choose_device(device))
    settings: dict[str, Any] = {"rounds": rounds, "batch_size": batch_size, "limit": limit, "views": views}
    stream = open_stream(
        method, domains, protocol=protocol, seed=seed, keep_classes=keep_classes, score_on=score_on, **settings
    )
    stream.cache(no_progress)
    return play(method, stream, progress or no_progress)


def play(method: Method, stream: Stream, progress: Progress, watcher: Watcher | None = None) -> Report:
    """`watcher` is shown the last whole batch of each segment."""
    device, total = device_of(method), stream.batches
    protocol = stream.record() | {"earlier_batches": getattr(method, "batches", None)}
    counter, shifts = ErrorCounter(stream), ShiftTracker(method, stream)
    seconds: list[float] = []
    way_out = f"lower --batch-size from {stream.batch_size}, or give a smaller size"
    with explain_out_of_memory(way_out), PeakMemory(device) as memory:
        for index, segment in enumerate(stream.segments):
            if segment.reset:
                method.reset()
                shifts.restart()
            counter.start(segment)
            predictions = []
            with seeded(stream.seed, 1, index):  # a user's Dataset may draw random numbers
                for number, images in enumerate(counter.batches(segment), start=1):
                    if watcher and number == max(len(segment.rows) // stream.batch_size, 1):
                        watcher(segment.name, images.to(device))
                    scores, taken = _timed_scores(method, images, stream.views, device)
                    seconds.append(round(taken, 6))
                    if scores.isnan().any():
                        raise ShiftplugError(f"the model's output is NaN in {segment.name!r}; check its weights")
                    predictions.append(stream.outputs.predictions(scores) if stream.outputs else scores.argmax(dim=1))
                    shifts.look(len(counter.batch_errors) + number - 1)
                    progress(len(counter.batch_errors) + number, total)
            counter.mark(segment, torch.cat(predictions))

    made_by = getattr(method, "provenance", {"method": type(method).__name__})
    errors = counter.errors(range(stream.rounds))
    median, p99, worst = batch_times(seconds)
    return Report(
        method=made_by["method"],
        mean_error=statistics.fmean(errors.values()),
        errors=errors,
        images={name: counter.played[name, 0] * stream.rounds for name in errors},
        seconds=round(sum(seconds), 4),
        provenance=json_safe(made_by | {"data": counter.record(), "protocol": protocol} | environment(device)),
        peak_memory_mb=round(memory.megabytes, 1),
        round_errors=[statistics.fmean(counter.errors([index]).values()) for index in range(stream.rounds)],
        batch_errors=counter.batch_errors,
        starts=counter.starts,
        shifts=shifts.found,
        median_batch_seconds=median,
        p99_batch_seconds=p99,
        worst_batch_seconds=worst,
        batch_seconds=seconds,
        block_errors=counter.block_errors(),
    )


def read_through(stream: Stream) -> Any:
    """The record of the data that `play` would give, with no method run."""
    counter = ErrorCounter(stream)
    for index, segment in enumerate(stream.segments):
        with seeded(stream.seed, 1, index):
            counter.mark(segment, torch.zeros(sum(map(len, counter.batches(segment))), dtype=torch.long))
    return json_safe(counter.record())


def _timed_scores(method: Method, images: Tensor, views: int, device: torch.device) -> tuple[Tensor, float]:
    """The logits on the CPU, and the seconds until they were there."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # or work that `inspect` or a reset left queued would be counted
    started = time.perf_counter()
    scores = _scores(method, images.to(device), views).cpu()
    return scores, time.perf_counter() - started


def _scores(method: Method, images: Tensor, views: int) -> Tensor:
    """The logits. Both views are predicted by the same state, and only the plain one is learned from."""
    if views == 1:
        return class_scores(method, method(images).detach())
    mirrored = method.predict(images.flip(3)).detach()
    return class_scores(method, (mirrored + method(images).detach()) / 2)
