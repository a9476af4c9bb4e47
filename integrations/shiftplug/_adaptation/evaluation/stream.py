"""Turns domains into the stream that a method is played, and refuses beforehand what could not be played."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shiftplug._adaptation.corruptions.regenerated import Regenerated
from shiftplug._adaptation.evaluation.class_subset import ClassSubset, KeepClasses, check_keep_classes, choose_classes
from shiftplug._adaptation.evaluation.matching import (
    ScoredOutputs,
    match_labels,
    match_targets,
    model_classes,
    scored_outputs,
)
from shiftplug._adaptation.evaluation.metrics import SCORINGS, Scoring, require_packages, require_targets
from shiftplug._adaptation.evaluation.protocols import (
    Segment,
    StreamDomain,
    arrange,
    check_concentration,
    check_protocol,
    transitions,
)
from shiftplug._adaptation.method import Method, class_scores, task_of
from shiftplug._adaptation.presets import choose_preset
from shiftplug._core.errors import ShiftplugError, describe_error, whole_number
from shiftplug._core.limits import check_memory
from shiftplug._core.random_state import seeded
from shiftplug._core.runtime import Progress
from shiftplug._data.annotations import MappingLike
from shiftplug._data.datasets import Data, as_image_set
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._models.batches import BatchShapeError
from shiftplug._models.classifier import Classifier
from shiftplug._models.tasks.choice import CLASSIFICATION, DETECTION, detached, task_named
from shiftplug._models.tasks.task import Task

_BATCH_SIZES = {"cifar": 200, "imagenet": 64}  # the field's
# What PyTorch says where a decoder joins maps of two scales, and halving a side has rounded it.
_UNEQUAL_MAPS = re.compile("at non-singleton dimension [23]|Sizes of tensors must match except in dimension 1")
_LABELS = {"classification": "a class for each image", "segmentation": "masks", "detection": "boxes"}


@dataclass(frozen=True)
class Stream:
    domains: Sequence[StreamDomain]  # in the order that they were given
    segments: Sequence[Segment]
    samples: Mapping[str, Tensor]  # one image of each shape, under the first domain that has it
    protocol: str
    batch_size: int
    limit: int | None
    views: int
    seed: int
    subset: ClassSubset | None
    outputs: ScoredOutputs | None
    task: Task
    scorings: Mapping[str, Scoring]  # by domain; none for classification
    classes: int = 0  # a classifier's outputs
    concentration: float | None = None
    shuffle: bool = False
    domain_order: Sequence[int] | None = None  # if they were shuffled
    clean: "Stream | None" = None  # which is predicted after each segment, and never learned from

    @property
    def images(self) -> int:
        return sum(len(segment.rows) for segment in self.segments)

    @property
    def batches(self) -> int:
        return sum(-(-len(segment.rows) // self.batch_size) for segment in self.segments)

    @property
    def rounds(self) -> int:
        return self.segments[-1].round + 1

    def record(self) -> dict[str, Any]:
        settings = ("rounds", "batch_size", "limit", "views", "seed")
        record: dict[str, Any] = {"name": self.protocol} | {name: getattr(self, name) for name in settings}
        played = [self.domains[index] for index in self.domain_order or range(len(self.domains))]
        if self.protocol == "drift":
            record["transitions"] = transitions(played)
        if self.domain_order:
            record["domain_order"] = [domain.name for domain in played]
        record |= {name: value for name in ("concentration", "shuffle") if (value := getattr(self, name))}
        if self.scorings:
            record["class_map"] = next(iter(self.scorings.values())).class_map.record()
        return record | (self.subset.record() if self.subset else {}) | (self.outputs.record() if self.outputs else {})

    def cache(self, progress: Progress) -> None:
        """Regenerate now what has to be, so that no method is timed beside that work."""
        played = ((domain.data, domain.rows) for domain in _played(self.domains, self.segments))
        waiting = [(data, rows) for data, rows in played if isinstance(data, Regenerated) and not data.cached(rows)]
        for done, (data, rows) in enumerate(waiting):
            progress(done, len(waiting))
            data.cache(rows)
            progress(done + 1, len(waiting))
        if self.clean is not None:
            self.clean.cache(progress)


def _played(domains: Sequence[StreamDomain], segments: Sequence[Segment]) -> list[StreamDomain]:
    """Each set that is read, once: the domains, and what the protocol made of them, such as other severities."""
    made = (domain for segment in segments for domain in segment.domains)
    return list({id(domain.data): domain for domain in (*domains, *made)}.values())


def device_of(method: Method) -> torch.device:
    return next((t.device for t in [*method.parameters(), *method.buffers()]), torch.device("cpu"))


def inspect(method: Method, images: Tensor) -> dict[str, Any]:
    """A method need not have `inspect`."""
    return method.inspect(images.to(device_of(method))) if hasattr(method, "inspect") else {}


def open_stream(
    method: Method,
    domains: Mapping[str, Data],
    *,
    protocol: str,
    rounds: int | None,
    batch_size: int | None,
    limit: int | None,
    views: int,
    seed: int,
    keep_classes: KeepClasses | None = None,
    score_on: str | None = None,
    class_map: MappingLike | None = None,
    concentration: float | None = None,
    shuffle: bool = False,
    shuffle_domains: bool = False,
    clean: Data | None = None,
) -> Stream:
    """The stream for `method`, and for any other on the same model that `try_method` passes."""
    rounds, keep_classes = check_protocol(protocol, rounds), check_keep_classes(keep_classes)
    concentration = check_concentration(protocol, concentration)
    if score_on not in (None, "all", "present"):
        raise ShiftplugError(f"score_on is all or present, not {score_on!r}")
    if shuffle and protocol == "video":
        raise ShiftplugError("the protocol video keeps the order of the frames, so it cannot shuffle them")
    batch_size = None if batch_size is None else whole_number("batch size", batch_size)
    limit = None if limit is None else whole_number("limit", limit)
    seed = whole_number("seed", seed, least=0)
    if whole_number("views", views) > 2:
        raise ShiftplugError(f"views must be 1, or 2 to average with the mirrored image, not {views}")
    if not isinstance(domains, Mapping) or not domains:
        raise ShiftplugError("domains must be a non-empty mapping from names to Datasets; see load_domains")
    model = next((module for module in method.modules() if isinstance(module, Classifier)), None)
    samples: dict[str, Tensor] = {}
    order = "frames" if protocol == "video" else "shuffled" if shuffle else "usual"
    opened, answer = _opened(method, model, domains, order, seed, samples)
    task, clean_samples = task_of(method, answer), dict[str, Tensor]()
    if clean is not None:  # it is labelled and cut with the domains, and set apart below
        opened += _opened(method, model, {"clean": clean}, "shuffled" if shuffle else "usual", seed, clean_samples)[0]

    def predict(images: Tensor) -> Any:
        return try_method(method, {opened[0].name: images})

    scored, outputs, known = None, 0, model_classes(model, answer)
    if task == CLASSIFICATION:
        with seeded(0):
            opened, merged = match_labels(opened, known, predict, class_map, keep_classes)
        scored, outputs = scored_outputs(opened[: len(domains)], merged, score_on), len(merged)
    else:
        _check_dense_settings(task, protocol, views, keep_classes, score_on)
        require_packages(task)
        batch_size = batch_size or 1
    if protocol in ("mixed", "drift") and len(samples) > 1 and (task == CLASSIFICATION or batch_size != 1):
        one, other = list(samples)[:2]
        raise ShiftplugError(f"{one!r} and {other!r} differ in image shape, so they cannot share a batch; give a size")

    subset = None
    if keep_classes is not None or protocol == "few-classes":
        with seeded(seed, 3):
            subset = choose_classes({each.name: each.data for each in opened[: len(domains)]}, keep_classes, outputs)
        opened = [replace(domain, rows=subset.keep(domain.data, domain.rows)) for domain in opened]
    opened = [replace(domain, rows=domain.rows[:limit]) for domain in opened]
    _, channels, height, width = next(iter(samples.values())).shape
    batch_size = batch_size or _BATCH_SIZES[choose_preset((channels, height, width))]

    scorings: list[Scoring] = []
    if task != CLASSIFICATION:
        for domain in opened:
            require_targets(task, domain)
        with seeded(0):
            scorings = list(map(SCORINGS[task], match_targets(opened, known, predict, class_map)))
    scoring_of = dict(zip(map(id, opened), scorings, strict=False))  # a domain may be called clean too

    def stream_of(own: list[StreamDomain], played: list[Segment], own_samples: dict[str, Tensor], name: str) -> Stream:
        scorings = {domain.name: scoring_of[id(domain)] for domain in own if scoring_of}
        settings = name, batch_size, limit, views, seed, subset, scored, task, scorings, outputs
        return _checked(Stream(own, played, own_samples, *settings))

    opened, apart = opened[: len(domains)], opened[len(domains) :]
    with seeded(seed, 4):
        domain_order = torch.randperm(len(opened)).tolist() if shuffle_domains else None
    with seeded(seed, 2):
        segments = arrange(protocol, [opened[i] for i in domain_order or range(len(opened))], rounds, concentration)
        stream = stream_of(opened, segments, samples, protocol)
        watched = stream_of(apart, arrange("continual", apart, 1, None), clean_samples, "continual") if apart else None
    return replace(stream, concentration=concentration, shuffle=bool(shuffle), domain_order=domain_order, clean=watched)


def _opened(
    method: Method,
    model: Classifier | None,
    domains: Mapping[str, Data],
    order: str,
    seed: int,
    samples: dict[str, Tensor],
) -> tuple[list[StreamDomain], Any]:
    """The domains as the model takes them, and one of its answers. `samples` gets an image of each shape."""
    opened = []
    for name, data in domains.items():
        with seeded(seed, 0):  # alike for each, so that a domain's images do not depend on which others are played
            images = as_image_set(data).for_model(Preprocessing() if model is None else model.preprocessing)
            rows = images.frame_order() if order == "frames" else images.order()
            rows = rows[torch.randperm(len(rows))] if order == "shuffled" else rows
            sample = images.batch(rows[:1])
        if all(sample.shape != other.shape for other in samples.values()):
            samples[str(name)], answer = sample, try_method(method, {str(name): sample})
        opened.append(StreamDomain(str(name), images, rows))
        _require_same_task(opened[-1], task_of(method, answer))
    return opened, answer


def _checked(stream: Stream) -> Stream:
    """Refuse one whose images could not be read, or could not share a batch."""
    for domain in _played(stream.domains, stream.segments):
        if not len(domain.rows):
            raise ShiftplugError(f"{domain.name!r} has no image of the classes to keep")
        domain.data.check(domain.rows)
    if stream.batch_size != 1:
        _require_one_size(stream.domains)
    images = min(stream.batch_size, max(len(segment.rows) for segment in stream.segments))
    values = max(map(torch.numel, stream.samples.values()))
    check_memory((images, values), f"a batch of {images:,} images", "lower the batch size, or give a smaller size")
    return stream


def _require_same_task(domain: StreamDomain, task: Task) -> None:
    own = task_named(domain.data.annotations.task) if domain.data.annotations is not None else CLASSIFICATION
    if own != task:
        raise ShiftplugError(
            f"the model's task is {task.name}, which is scored on {_LABELS[task.name]}, but {domain.name!r} has "
            f"{_LABELS[own.name]}; give other data, or --task {own.name} if the model's output was misread"
            + "".join(f" ({note})" for note in domain.data.findings.notes)
        )


def _require_one_size(domains: Sequence[StreamDomain]) -> None:
    for domain in domains:
        annotations, resized = domain.data.annotations, domain.data.preprocessing.size is not None
        if annotations is not None and not resized and len(set(map(annotations.size, domain.rows.tolist()))) > 1:
            raise ShiftplugError(
                f"the frames of {domain.name!r} differ in size, so they cannot share a batch; "
                "give a size, or a batch size of 1"
            )


def _check_dense_settings(task: Task, protocol: str, views: int, keep_classes: object, score_on: str | None) -> None:
    by_class = f"needs one class for each image, and {task.name} has {_LABELS[task.name]}"
    if protocol in ("correlated", "dirichlet", "clips", "few-classes"):
        raise ShiftplugError(f"the protocol {protocol} {by_class}; choose another, such as continual or video")
    for name, value in (("keep_classes", keep_classes), ("score_on", score_on)):
        if value is not None:
            raise ShiftplugError(f"{name} {by_class}; class_map chooses the outputs that may win")
    if task == DETECTION and views > 1:
        raise ShiftplugError("views must be 1 for a detector, since the boxes of two views cannot be averaged")


def try_method(method: Method, samples: Mapping[str, Tensor]) -> Any:
    """Try it on each sample, without adapting. Gives the last answer, with a score for each class."""
    for domain, sample in samples.items():
        with blaming_the_shape(domain, sample), torch.no_grad():
            answer = _by_class(method, method.predict(sample.to(device_of(method))))
    return answer


@contextmanager
def blaming_the_shape(domain: str, images: Tensor) -> Iterator[None]:
    """For the first images of their shape."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ShiftplugError) and not isinstance(error, BatchShapeError):
            raise
        shape = " x ".join(map(str, images.shape[1:]))
        hint = "; give a --size whose sides are multiples of 32" if _UNEQUAL_MAPS.search(str(error)) else ""
        raise ShiftplugError(
            f"the model cannot take the {shape} images of {domain!r}: {describe_error(error)}{hint}"
        ) from error


def scores_of(method: Method, images: Tensor, stream: Stream, instead: Callable[[Tensor], Any] | None = None) -> Any:
    """The answer that is scored. Both views are predicted by the same state, and only the plain one is learned from.

    The method's own model, or its `predict`, may answer `instead`.
    """
    if stream.views == 1:
        return _by_class(method, detached((instead or method)(images)))
    mirrored = stream.task.flipped((instead or method.predict)(images.flip(3)).detach(), images.shape[3])
    return _by_class(method, (mirrored + (instead or method)(images).detach()) / 2)


def _by_class(method: Method, answer: Any) -> Any:
    return class_scores(method, answer) if isinstance(answer, Tensor) else answer
