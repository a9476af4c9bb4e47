"""Online evaluation: each batch is predicted once, in order, before the method learns from it."""

import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from shiftplug._adaptation.evaluation.class_subset import KeepClasses
from shiftplug._adaptation.evaluation.counting import Counter, ErrorCounter, MetricCounter, ShiftTracker
from shiftplug._adaptation.evaluation.peak_memory import PeakMemory
from shiftplug._adaptation.evaluation.predictions import check_predictions, save_predictions
from shiftplug._adaptation.evaluation.protocols import Segment
from shiftplug._adaptation.evaluation.record import hashes_of
from shiftplug._adaptation.evaluation.stream import Stream, blaming_the_shape, device_of, open_stream, scores_of
from shiftplug._adaptation.method import Method, class_logits
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import PathLike
from shiftplug._core.paths import without_paths
from shiftplug._core.random_state import seeded
from shiftplug._core.records import environment, json_safe
from shiftplug._core.runtime import Progress, choose_device, explain_out_of_memory, no_progress
from shiftplug._data.annotations import MappingLike
from shiftplug._data.datasets import Data
from shiftplug._models.passes import PassCount, counting_passes
from shiftplug._reports.records import batch_times
from shiftplug._reports.results import Report


class Watcher(Protocol):
    def before(self, segment: Segment, images: Tensor) -> None:
        """A batch that is about to be played, on the method's device."""

    def after(self, segment: Segment, place: int, images: Tensor, answer: Any) -> None:
        """The same on the CPU, with the place of its first image in the segment, and the answer that was scored."""


def evaluate(
    method: Method,
    domains: Mapping[str, Data],
    *,
    protocol: str = "continual",
    rounds: int | None = None,
    concentration: float | None = None,
    shuffle: bool = False,
    shuffle_domains: bool = False,
    batch_size: int | None = None,
    limit: int | None = None,
    keep_classes: KeepClasses | None = None,
    score_on: str | None = None,
    class_map: MappingLike | None = None,
    views: int = 1,
    clean: Data | None = None,
    predictions: PathLike | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: Progress | None = None,
) -> Report:
    """Play a stream to a method, and measure its online error: each batch is predicted before it is learned from.

    The method goes on from its present state, and is left adapted. It never sees the labels.
    Segmentation is measured by mIoU and Dice, and detection by COCO's mAP; they need `shiftplug[metrics]`.

    Args:
        method: What `adapt` returned.
        domains: The stream in order, as `load_domains` gives it: a Dataset, or `(images, labels)`, for each name.
        protocol: The order of play: continual, reset, gradual, mixed, correlated, dirichlet (the classes come
            unevenly), recurring, video (never shuffled), clips (video that is simulated from still images), drift
            (each domain turns gradually into the next) or few-classes.
        rounds: How often "recurring" plays the stream. Left out, 3.
        concentration: Of "dirichlet". Lower gives longer runs of one class. Left out, 0.1.
        shuffle: Shuffle each domain's images with the seed, even those of an array.
        shuffle_domains: Play the domains in an order that the seed draws. The report keeps the order that was given.
        batch_size: Left out, 200 for small images and 64 for large; 1 for segmentation and detection.
        limit: The most images to play of each domain, counted after `keep_classes`.
        keep_classes: Play only some classes, under any protocol: a number of them to draw, or a list of their names or
            labels. Left out, "few-classes" draws a tenth of them, and at least two.
        score_on: For data that has only some of the model's classes: "present" chooses each prediction among those,
            as ImageNet-R is scored, and "all" among all outputs. Left out, "all".
        class_map: The data's class for each of the model's outputs, by number or by name: a list, a dict, or a file.
            Several outputs may have one class. Left out, classes are matched by name, or else by number, and a
            match that is in doubt is refused.
        views: 2 averages each image's logits with those of its mirror image.
        clean: Labelled clean images, to measure forgetting. They are predicted before the first domain and after each,
            and are never learned from. `limit` and `keep_classes` apply to them too.
        predictions: An .npz file for every image's logits, label and domain, if the model is a classifier.
        seed: Shuffles folders, and arrays that are sorted by class. It also draws the classes to keep.
        device: Where to move the method. Left out, it stays where it is.
        progress: Called with the batches done and the batches in all.

    Returns:
        A `Report`, with the error in percent on each domain, and any other `metrics`.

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
    settings |= {"keep_classes": keep_classes, "score_on": score_on, "class_map": class_map}
    settings |= {"concentration": concentration, "shuffle": shuffle, "shuffle_domains": shuffle_domains}
    stream = open_stream(method, domains, protocol=protocol, clean=clean, seed=seed, **settings)
    if predictions is not None:
        check_predictions(stream, predictions)
    stream.cache(no_progress)
    return play(method, stream, progress or no_progress, predictions=predictions)


def play(
    method: Method,
    stream: Stream,
    progress: Progress,
    watcher: Watcher | None = None,
    predictions: PathLike | None = None,
    hashes: Mapping[str, str] | None = None,
) -> Report:
    """`watcher` is shown the last whole batch of each segment."""
    hashes = hashes or hashes_of(method)
    device, total = device_of(method), stream.batches
    protocol = stream.record() | {"earlier_batches": getattr(method, "batches", None)}
    counter = _counter(stream) if predictions is None else ErrorCounter(stream, keeps_logits=True)
    shifts, passes, forgetting = ShiftTracker(method, stream), PassCount(), _Forgetting(method, stream.clean)
    seconds: list[float] = []
    shapes = {sample.shape[1:] for sample in stream.samples.values()}  # that the model is known to take
    way_out = f"lower --batch-size from {stream.batch_size}, or give" if stream.batch_size > 1 else "give"
    with explain_out_of_memory(f"{way_out} a smaller size"), PeakMemory(device) as memory:
        with memory.paused():
            forgetting.measure("")
        for index, segment in enumerate(stream.segments):
            if segment.reset:
                method.reset()
                shifts.restart()
            counter.start(segment)
            with seeded(stream.seed, 1, index):  # a user's Dataset may draw random numbers
                for number, images in enumerate(counter.batches(segment), start=1):
                    watching = watcher if number == max(len(segment.rows) // stream.batch_size, 1) else None
                    if watching:
                        watching.before(segment, images.to(device))
                    with nullcontext() if images.shape[1:] in shapes else blaming_the_shape(segment.name, images):
                        answer, taken = _timed_answer(method, images, stream, device, passes)
                    shapes.add(images.shape[1:])
                    seconds.append(round(taken, 6))
                    with memory.paused() if stream.scorings else nullcontext():
                        counter.count(segment, images, _checked(method, answer, segment))
                        if watching:
                            watching.after(segment, (number - 1) * stream.batch_size, images, answer)
                        del answer  # or it would count toward the next batch's memory
                    shifts.look(len(seconds) - 1)
                    progress(len(seconds), total)
            counter.finish(segment)
            with memory.paused():
                forgetting.measure(segment.name)

    made_by = getattr(method, "provenance", {"method": type(method).__name__})
    figures = counter.figures()
    median, p99, worst = batch_times(seconds)
    played = {"data": counter.record(), "protocol": protocol} | forgetting.record
    provenance = without_paths(made_by | {"hashes": hashes} | played | surroundings(stream, device))
    if predictions is not None and isinstance(counter, ErrorCounter):
        save_predictions(predictions, stream, torch.cat(counter.logits or []), provenance)
        provenance["predictions"] = Path(predictions).name
    return Report(
        method=made_by["method"],
        mean_error=statistics.fmean(figures["errors"].values()),
        images={name: counter.played[name] for name in figures["errors"]},
        seconds=round(sum(seconds), 4),
        provenance=provenance,
        peak_memory_mb=round(memory.megabytes, 1),
        batch_errors=counter.batch_errors,
        starts=counter.starts,
        shifts=shifts.found,
        median_batch_seconds=median,
        p99_batch_seconds=p99,
        worst_batch_seconds=worst,
        batch_seconds=seconds,
        forward_passes=round(passes.forward / stream.images, 4) if passes.forward else None,
        backward_passes=round(passes.backward / stream.images, 4) if passes.forward else None,
        clean_errors=forgetting.errors,
        **figures,
    )


class _Forgetting:
    """The error on the clean images, each time that it is measured."""

    def __init__(self, method: Method, clean: Stream | None) -> None:
        self.method, self.clean = method, clean
        self.errors: list[list[Any]] = []
        self.record: dict[str, Any] = {}

    def measure(self, after: str) -> None:
        if (clean := self.clean) is None:
            return
        method, device = self.method, device_of(self.method)

        def predicted(segment: Segment, images: Tensor) -> Any:
            answer = scores_of(method, images.to(device), clean, instead=method.predict)
            return _checked(method, _for_counting(answer), segment)

        counter = _counted(clean, predicted)
        self.errors.append([after, *counter.figures()["errors"].values()])
        self.record = {"clean": counter.record()}


def surroundings(stream: Stream, device: torch.device) -> dict[str, Any]:
    """The hardware and the versions, with those of what scores the stream."""
    record = environment(device)
    record["versions"] |= {name: version(name) for scoring in stream.scorings.values() for name in scoring.packages}
    return record


def read_through(stream: Stream) -> dict[str, Any]:
    """The records of the data that `play` would give, with no method run."""
    streams = {"data": stream, "clean": stream.clean}
    return json_safe({name: _counted(each, lambda *_: None).record() for name, each in streams.items() if each})


def _counted(stream: Stream, answer: Callable[[Segment, Tensor], Any]) -> Counter:
    counter = _counter(stream)
    for index, segment in enumerate(stream.segments):
        counter.start(segment)
        with seeded(stream.seed, 1, index):
            for images in counter.batches(segment):
                counter.count(segment, images, answer(segment, images))
        counter.finish(segment)
    return counter


def _counter(stream: Stream) -> Counter:
    return MetricCounter(stream) if stream.scorings else ErrorCounter(stream)


def _timed_answer(
    method: Method, images: Tensor, stream: Stream, device: torch.device, passes: PassCount
) -> tuple[Any, float]:
    """The answer, and the seconds until it was ready."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # or work that `inspect` or a reset left queued would be counted
    started = time.perf_counter()
    with counting_passes(passes):
        answer = _for_counting(scores_of(method, images.to(device), stream))
    return answer, time.perf_counter() - started


def _for_counting(answer: Any) -> Any:
    """On the CPU, once it is ready. A map of logits is large, and so stays on the device."""
    if not isinstance(answer, Tensor):
        return [{key: value.cpu() for key, value in found.items()} for found in answer]
    if answer.ndim == 2:
        return answer.cpu()
    answer[0, 0, 0, 0].cpu()  # waits for the device
    return answer


def _checked(method: Method, answer: Any, segment: Segment) -> Any:
    """Refuse NaN. A classifier's answer comes back as logits."""
    parts = [answer] if isinstance(answer, Tensor) else [found[key] for found in answer for key in ("boxes", "scores")]
    if any(part.numel() and part.max().isnan() for part in parts):
        raise ShiftplugError(f"the model's output is NaN in {segment.name!r}; check its weights")
    return class_logits(method, answer) if isinstance(answer, Tensor) and answer.ndim == 2 else answer
