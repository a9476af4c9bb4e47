"""`evaluate`: runs a method on a stream, measures it, and records what made the result, and any logits."""

import io
import json
import statistics
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shiftplug._adaptation.evaluation.class_subset import KeepClasses
from shiftplug._adaptation.evaluation.counting import ErrorCounter, MetricCounter, Reader
from shiftplug._adaptation.evaluation.labelled import (
    known_hashes,
    label_record,
    labels_wanted,
    reveal_labels,
    without_labelled,
)
from shiftplug._adaptation.evaluation.peak_memory import PeakMemory
from shiftplug._adaptation.evaluation.protocols import Frame, Segment
from shiftplug._adaptation.evaluation.stream import Stream, StreamSettings, open_stream
from shiftplug._adaptation.inference import check_not_nan, classifier_in, device_of, explain_shape_error, inspect, timed
from shiftplug._adaptation.method import Method, class_logits
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import PathLike, check_writable, write_atomically
from shiftplug._core.fingerprints import code_fingerprint, content_fingerprint, key_digest
from shiftplug._core.limits import check_memory
from shiftplug._core.paths import without_paths
from shiftplug._core.plugins.options import list_options
from shiftplug._core.plugins.registry import registry
from shiftplug._core.random_state import seeded
from shiftplug._core.records import environment, json_safe
from shiftplug._core.runtime import Progress, choose_device, explain_out_of_memory, no_progress
from shiftplug._data.class_lists import MappingLike
from shiftplug._data.datasets import Data
from shiftplug._models.classifier import hidden_fingerprint
from shiftplug._models.passes import PassCount, counting_passes
from shiftplug._reports.records import batch_times
from shiftplug._reports.results import Report

# Is shown a batch, with its segment and first frame, before it is predicted. It gives a function that takes the output.
Watcher = Callable[[Segment, Frame, Tensor], Callable[[Any], None]]
Log = Callable[[dict[str, float], int], object]

FORMAT = "shiftplug.logits"  # the .npz file of predictions
VERSION = 1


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
    leave_out: Method | None = None,
    predictions: PathLike | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: Progress | None = None,
    log: Log | None = None,
) -> Report:
    """Run a method on a stream, and measure its online error: each batch is predicted before it is learned from.

    The method goes on from its present state, and is left adapted. It never sees the labels that it is scored on:
    frames that were labelled for it are left out. If it has the option `labels`, they are first picked from the stream.
    Segmentation is measured by mIoU and Dice, and detection by COCO's mAP; they need `shiftplug[metrics]`.

    Args:
        method: What `adapt` returned.
        domains: The stream in order, as `load_domains` gives it: a Dataset, or `(images, labels)`, for each name.
        protocol: The order of the images: continual, reset, gradual, mixed, correlated, dirichlet (the classes come
            unevenly), recurring, video (never shuffled), clips (video that is simulated from still images), drift
            (each domain turns gradually into the next) or few-classes.
        rounds: How often "recurring" repeats the stream. Left out, 3.
        concentration: Of "dirichlet". Lower gives longer runs of one class. Left out, 0.1.
        shuffle: Shuffle each domain's images with the seed, even those of an array.
        shuffle_domains: Put the domains in an order that the seed draws. The report keeps the order that was given.
        batch_size: Left out, 200 for small images and 64 for large; 1 for segmentation and detection.
        limit: The most images to take from each domain, counted after `keep_classes`.
        keep_classes: Keep only some classes, under any protocol: a number of them to draw, or a list of their names or
            labels. Left out, "few-classes" draws a tenth of them, and at least two.
        score_on: For data that has only some of the model's classes: "present" chooses each prediction among those,
            as ImageNet-R is scored, and "all" among all outputs. Left out, "all".
        class_map: The data's class for each of the model's outputs, by number or by name: a list, a dict, or a file.
            Several outputs may have one class. Left out, classes are matched by name, or else by number, and a
            match that is in doubt is refused.
        views: 2 averages each image's logits with those of its mirror image.
        clean: Labelled clean images, to measure forgetting. They are predicted before the first domain and after each,
            and are never learned from. `limit` and `keep_classes` apply to them too.
        leave_out: Another method, whose labelled frames are left out too, so that both are scored on the same images.
        predictions: An .npz file for every image's logits, label and domain, if the model is a classifier.
        seed: Shuffles folders, and arrays that are sorted by class. It also draws the classes to keep.
        device: Where to move the method. Left out, it stays where it is.
        progress: Called with the batches done and the batches in all.
        log: Called as `wandb.log` is, with a flat dict of numbers and the batches done. After each batch it gets
            "batch/error" and "batch/seconds", and at the end `report.figures`.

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
    settings = StreamSettings(
        protocol=protocol,
        rounds=rounds,
        concentration=concentration,
        shuffle=shuffle,
        shuffle_domains=shuffle_domains,
        batch_size=batch_size,
        limit=limit,
        keep_classes=keep_classes,
        score_on=score_on,
        class_map=class_map,
        views=views,
        seed=seed,
    )
    stream = open_stream(method, domains, settings, clean)
    if predictions is not None:
        check_predictions(stream, predictions)
    if labels_wanted(leave_out) and leave_out is not method:
        raise ShiftplugError("the method of leave_out has no labels yet; evaluate it first")
    known = known_hashes(method) | known_hashes(leave_out)
    stream = without_labelled(stream, known, {labels_wanted(method)}, method, device_of(method), no_progress)
    stream.cache(no_progress)
    report = run_stream(method, stream, progress or no_progress, predictions=predictions, log=log)
    if log is not None:
        log(report.figures, len(report.batch_errors))
    return report


def run_stream(
    method: Method,
    stream: Stream,
    progress: Progress,
    watcher: Watcher | None = None,
    predictions: PathLike | None = None,
    hashes: Mapping[str, str] | None = None,
    log: Log | None = None,
) -> Report:
    """`watcher` is shown the last whole batch of each segment."""
    hashes = hashes or hashes_of(method)
    reveal_labels(method, stream)
    protocol = stream.record() | {"earlier_batches": getattr(method, "batches", None)}
    run = _Run(method, stream, keeps_logits=predictions is not None)
    clean_errors, clean_record = [], {}

    def measure_forgetting(after: str) -> None:
        if stream.clean is not None:
            with run.memory.paused():
                error, clean_record["clean"] = _clean_error(method, stream.clean)
            clean_errors.append([after, error])

    advice = f"lower --batch-size from {stream.batch_size}, or give" if stream.batch_size > 1 else "give"
    with explain_out_of_memory(f"{advice} a smaller size"), run.memory:
        measure_forgetting("")
        for index, segment in enumerate(stream.segments):
            run.segment(index, progress, watcher, log)
            measure_forgetting(segment.name)

    made_by = getattr(method, "provenance", {"method": type(method).__name__})
    record = {"hashes": hashes, "data": run.reader.record(), "protocol": protocol} | clean_record | label_record(method)
    provenance = without_paths(made_by | record | surroundings(stream, run.device))
    if predictions is not None and isinstance(run.counter, ErrorCounter):
        save_predictions(predictions, stream, torch.cat(run.counter.logits), provenance)
        provenance["predictions"] = Path(predictions).name
    figures, passes = run.counter.figures(), run.passes
    median, p99, worst = batch_times(run.seconds)
    return Report(
        method=made_by["method"],
        mean_error=statistics.fmean(figures["errors"].values()),
        seconds=round(sum(run.seconds), 4),
        provenance=provenance,
        peak_memory_mb=round(run.memory.megabytes, 1),
        starts=stream.starts(),
        shifts=run.shifts,
        median_batch_seconds=median,
        p99_batch_seconds=p99,
        worst_batch_seconds=worst,
        batch_seconds=run.seconds,
        forward_passes=round(passes.forward / stream.images, 4) if passes.forward else None,
        backward_passes=round(passes.backward / stream.images, 4) if passes.forward else None,
        clean_errors=clean_errors,
        **figures,
    )


class _Run:
    """The measurements of one method on one stream, so far."""

    def __init__(self, method: Method, stream: Stream, *, keeps_logits: bool) -> None:
        self.method, self.stream, self.device = method, stream, device_of(method)
        self.batches = stream.first_batches()[-1]
        self.reader, self.counter = Reader(stream), _counter(stream, keeps_logits)
        self.memory, self.passes = PeakMemory(self.device), PassCount()
        self.seconds: list[float] = []
        self.shapes = {sample.shape[1:] for sample in stream.samples.values()}  # that the model is known to take
        self.shift_count = self._count_shifts()
        self.shifts: list[int] | None = None if self.shift_count is None else []  # the batches that raised the count

    def segment(self, index: int, progress: Progress, watcher: Watcher | None, log: Log | None) -> None:
        segment, size = self.stream.segments[index], self.stream.batch_size
        if segment.reset:
            self.method.reset()
            self.shift_count = self._count_shifts()
        with seeded(self.stream.settings.seed, 1, index):  # a user's Dataset may draw random numbers
            for number, batch in enumerate(self.reader.batches(segment)):
                is_last = number == max(len(segment.rows) // size - 1, 0)
                show = watcher(segment, segment.image(number * size), batch.images) if watcher and is_last else None
                output = self._timed_output(segment, batch.images)
                with self.memory.paused() if segment.domains[0].scoring else nullcontext():
                    self.counter.count(batch, _checked(self.method, output, segment))
                    if show:
                        show(output)
                    del output  # or it would count toward the next batch's memory
                if self.shifts is not None and (count := self._count_shifts()) != self.shift_count:
                    self.shift_count = count
                    self.shifts.append(len(self.seconds) - 1)
                progress(len(self.seconds), self.batches)
                if log is not None:
                    figures = {"batch/error": self.counter.batch_errors[-1], "batch/seconds": self.seconds[-1]}
                    log({name: each for name, each in figures.items() if each is not None}, len(self.seconds))
        self.counter.finish(segment)

    def _timed_output(self, segment: Segment, images: Tensor) -> Any:
        def step() -> Any:
            with counting_passes(self.passes):
                return _when_ready(self.stream.output(self.method, images.to(self.device)))

        with nullcontext() if images.shape[1:] in self.shapes else explain_shape_error(segment.name, images):
            output, seconds = timed(step, self.device)
        self.shapes.add(images.shape[1:])
        self.seconds.append(round(seconds, 6))
        return output

    def _count_shifts(self) -> int | None:
        return inspect(self.method, next(iter(self.stream.samples.values()))).get("shifts")


def _clean_error(method: Method, clean: Stream) -> tuple[float, Any]:
    """The error without adapting, and the record of the images."""
    (segment,), reader, counter = clean.segments, Reader(clean), _counter(clean)
    with seeded(clean.settings.seed, 1, 0):
        for batch in reader.batches(segment):
            output = _when_ready(clean.output(method, batch.images.to(device_of(method)), instead=method.predict))
            counter.count(batch, _checked(method, output, segment))
    counter.finish(segment)
    return counter.figures()["errors"][segment.name], reader.record()


def _counter(stream: Stream, keeps_logits: bool = False) -> ErrorCounter | MetricCounter:
    return MetricCounter(stream) if stream.domains[0].scoring else ErrorCounter(stream, keeps_logits=keeps_logits)


def _when_ready(output: Any) -> Any:
    """Wait for the device, and move the output to the CPU. A map of logits is large, so it stays."""
    if not isinstance(output, Tensor):
        return [{key: value.cpu() for key, value in found.items()} for found in output]
    if output.ndim == 2:
        return output.cpu()
    output[0, 0, 0, 0].cpu()
    return output


def _checked(method: Method, output: Any, segment: Segment) -> Any:
    """Refuse NaN. A classifier's output comes back as logits."""
    check_not_nan(output, f"in {segment.name!r}")
    return class_logits(method, output) if isinstance(output, Tensor) and output.ndim == 2 else output


def hashes_of(method: nn.Module) -> dict[str, str]:
    """Take them before the run: an edit during it does not reach the code that is running."""
    record = getattr(method, "provenance", {})
    full_name = f"{record.get('owner', '').partition(' ')[0]}:{record.get('method')}"
    entries = [entry for entry in registry().entries if (entry.kind, entry.full_name) == ("method", full_name)]
    declared = list_options(entries[0].options) if entries else {}
    options = record.get("options", {}).items()
    texts = {name: value for name, value in options if name not in declared or declared[name].takes_text}
    models = [] if (model := classifier_in(method)) is None else [model]
    hashes = {
        "code": code_fingerprint(type(method), *entries),
        "model code": code_fingerprint(*(model.source["spec"] for model in models)),
        "files": key_digest([content_fingerprint(texts), *map(hidden_fingerprint, models)]),
    }
    return hashes | ({"state": state_hash(method)} if getattr(method, "batches", 0) else {})


def state_hash(method: nn.Module) -> str:
    return key_digest(content_fingerprint([each for each in method.state_dict().values() if isinstance(each, Tensor)]))


def surroundings(stream: Stream, device: torch.device) -> dict[str, Any]:
    """The hardware and the versions, with those of the packages that score the stream."""
    record = environment(device)
    if scoring := stream.domains[0].scoring:
        record["versions"] |= {name: version(name) for name in scoring.packages}
    return record


def read_through(stream: Stream) -> dict[str, Any]:
    """The records of the data that a run would give, with no method run."""
    stream.cache(no_progress)
    reader = Reader(stream)
    for index, segment in enumerate(stream.segments):
        with seeded(stream.settings.seed, 1, index):
            deque(reader.batches(segment), maxlen=0)
    clean = {"clean": read_through(stream.clean)["data"]} if stream.clean else {}
    return without_paths(json_safe({"data": reader.record()} | clean))


def check_predictions(stream: Stream, path: PathLike) -> None:
    """Refuse before the run what could not be saved after it."""
    if stream.domains[0].scoring:
        raise ShiftplugError("only a classifier's predictions are saved here; shiftplug predict saves masks and boxes")
    check_memory((stream.images, stream.classes), f"the logits of {stream.images:,} images", "give a limit")
    check_writable(path, 4 * stream.images * stream.classes)


def saved_provenance(path: Path) -> dict[str, Any]:
    """Of the run whose predictions `path` holds; empty if it holds anything else."""
    with suppress(Exception), np.load(path.expanduser()) as saved:  # NumPy has several, by what is wrong with a file
        return dict(json.loads(str(saved["provenance"])))
    return {}


def save_predictions(path: PathLike, stream: Stream, logits: Tensor, provenance: dict[str, Any]) -> None:
    """`logits` has a row for each image, in stream order."""
    by_segment = [
        {
            "labels": segment.labels(),
            "domain": stream.domain_numbers(segment),
            "row": segment.rows,
            "round": torch.full_like(segment.rows, segment.round),
            "batch": first + torch.arange(len(segment.rows)) // stream.batch_size,
        }
        for segment, first in zip(stream.segments, stream.first_batches(), strict=False)
    ]
    arrays: dict[str, Any] = {name: torch.cat([each[name] for each in by_segment]).numpy() for name in by_segment[0]}
    names = [domain.name for domain in stream.domains]
    arrays |= {"logits": logits.numpy(), "predictions": logits.argmax(dim=1).numpy(), "domains": names}
    np.savez(content := io.BytesIO(), format=FORMAT, version=VERSION, provenance=json.dumps(provenance), **arrays)
    write_atomically(path, content.getvalue())
