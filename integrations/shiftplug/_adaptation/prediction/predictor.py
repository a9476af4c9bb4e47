"""Answers one batch after another, with the method and with the untouched model."""

import copy
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shiftplug._adaptation.baselines.source import Source
from shiftplug._adaptation.evaluation.stream import device_of, inspect, try_method
from shiftplug._adaptation.method import Method, class_scores, is_method, task_of
from shiftplug._adaptation.prediction import dense
from shiftplug._adaptation.prediction.masks import MaskFolder
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.paths import short_path
from shiftplug._core.runtime import explain_out_of_memory
from shiftplug._data.frames.frame import BATCH_SIZE, Batch, Frame, Place, UnreadableFrame, batches_of
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._models.classifier import Classifier, describe_model
from shiftplug._models.norm_layers import batch_norms, choose_statistics
from shiftplug._models.outputs import OutputForm, says_multi_label
from shiftplug._models.tasks.choice import CLASSIFICATION, DETECTION, SEGMENTATION, detached
from shiftplug._models.tasks.task import Task
from shiftplug._reports.drift.evidence import Answers, DenseAnswers, second_view
from shiftplug._reports.drift.log import DriftLog
from shiftplug._reports.drift.page import Subject

# The untouched model that a method is compared with.


def source_of(method: Method, model: nn.Module | None) -> Method | None:
    """The method `source` on the model that `method` began with; or None if `method` is just that."""
    if type(method) in (Source, Method):
        return None
    began_with = getattr(method, "provenance", {}).get("model", {}).get("sha256")
    if model is not None:
        if began_with not in (None, describe_model(model)["sha256"]):
            raise ShiftplugError(
                "the method began with other weights than model has; give the model that it was made of"
            )
        return Source(model).to(device_of(method))
    if isinstance(method, Method) and (restored := _as_it_began(method)) is not None:
        source = Source(restored)
        if source.provenance["model"]["sha256"] == began_with:
            return source
    raise ShiftplugError("source_label needs the untouched model, and this method no longer has it; give it as model=")


def _as_it_began(method: Method) -> nn.Module | None:
    """The method's copy of the model, with its first weights and its stored statistics."""
    model = copy.deepcopy(method.model)
    for layer in batch_norms(model):
        for key in [key for key, hook in layer._forward_pre_hooks.items() if hook is choose_statistics]:
            del layer._forward_pre_hooks[key]
    first = method._initial or method.state_dict()
    try:
        model.load_state_dict({key.removeprefix("model."): first[key] for key in first if key.startswith("model.")})
    except RuntimeError:  # it has gained or lost layers
        return None
    return model


_BOX_COLUMNS = ("label", "class", "confidence", "x1", "y1", "x2", "y2")
COLUMNS = {
    CLASSIFICATION.name: ("file", "frame", "label", "class", "confidence", "source_label", "domain", "time"),
    SEGMENTATION.name: ("file", "frame", "mask_file", "confidence", "changed", "domain", "time"),
    DETECTION.name: ("file", "frame", *_BOX_COLUMNS, "changed", "domain", "time"),
}


def flat_rows(row: Mapping[str, Any], task: str) -> list[dict[str, Any]]:
    """A detector's frame has one for each box, or else one with no box, so that no frame is missing."""
    boxes: list[dict[str, Any]] = []
    if task == DETECTION.name:
        found = zip(row["labels"].tolist(), row["classes"], row["scores"].tolist(), row["boxes"].tolist(), strict=True)
        for label, name, score, corners in found:
            cells = label, name, round(score, 4), *(round(corner, 2) for corner in corners)
            boxes.append(dict(zip(_BOX_COLUMNS, cells, strict=True)))
    return [{key: box.get(key, row.get(key)) for key in COLUMNS[task]} for box in boxes or [{}]]


_WARNED_FRAMES = 20  # a broken camera would otherwise fill a log
_SAME_SCENE = 0.25  # the change from frame to frame, as a share of the deviation; unrelated images have about 1.4


class Predictor:
    """With a `log`, it also gathers what the drift report needs.

    `on_task` is called once, as soon as the task is known, and before any frame is answered. It may refuse the task,
    and gives the folder for masks, if there is one. `ordered` says that the frames are known not to be shuffled.
    With `every_box`, a detector's rows also have the boxes under the usual threshold.
    """

    def __init__(
        self,
        method: Method,
        model: nn.Module | None,
        log: DriftLog | None,
        *,
        threshold: float | None = None,
        on_task: Callable[[Task], MaskFolder | None] = lambda _: None,
        ordered: bool = False,
        allow_ordered: bool = False,
        every_box: bool = False,
    ) -> None:
        if not is_method(method):
            raise ShiftplugError("predict takes a method; for a plain model, use adapt('source', model)")
        self.method, self.source, self.log = method, source_of(method, model), log
        modules = (*method.modules(), *(() if model is None else model.modules()))
        self.classifier = next((module for module in modules if isinstance(module, Classifier)), None)
        self.preprocessing = self.classifier.preprocessing if self.classifier else Preprocessing()
        self.threshold, self._on_task = None if threshold is None else dense.check_threshold(threshold), on_task
        self.task: Task | None = None
        self.masks: MaskFolder | None = None
        self.answered, self._ordered, self._allow_ordered, self._every_box = 0, ordered, allow_ordered, every_box
        if (task := self._task_before_any_frame()) is not None:
            self._take(task)
            self.preprocessing = self.preprocessing if task == CLASSIFICATION else self.preprocessing.uncropped()
        self.preprocessing.resize(torch.zeros(1, 3, 8, 8))  # its slow import is not the first frame's time
        self.classes = (self.classifier and self.classifier.classes) or []
        self.unreadable = self._skips = 0
        self._shape: torch.Size | None = None
        self._shifts: int | None = None

    def _task_before_any_frame(self) -> Task | None:
        """A model that has a size is tried, since its task says whether frames may be cropped to that."""
        if self.classifier is None or self.classifier.task is not None or self.preprocessing.size is None:
            return None if self.classifier is None else self.classifier.task
        with suppress(ShiftplugError):  # the first frame reports it
            blank = torch.zeros(1, self.preprocessing.channels or 3, *self.preprocessing.size)
            return task_of(self.method, try_method(self.method, {"": blank}))
        return None

    def _take(self, task: Task) -> None:
        if self.threshold is not None and task != DETECTION:
            raise ShiftplugError(f"threshold is for a detector's boxes, and this model's task is {task.name}")
        self.task, self.masks = task, self._on_task(task)
        if self._ordered:
            self._require_no_shuffling()

    def _require_no_shuffling(self) -> None:
        needs = self.task == CLASSIFICATION and getattr(self.method, "needs_shuffled_batches", False)
        if needs and not self._allow_ordered:
            raise ShiftplugError(
                f"{self.subject('').method} needs shuffled batches, and does harm on a video, on frames of one scene, "
                "or on one subfolder after another; choose another method, or insist with --allow-ordered "
                "(allow_ordered=True)"
            )

    def batches(self, frames: Iterable[Frame], size: int | None, taken: int = 0) -> Iterator[Batch]:
        """The model has been tried on the first batch, and a classifier on each shape."""
        for batch in batches_of(frames, size, self._skip, taken, self._usual_batch_size):
            self._try(batch.places[0], batch.images[0])
            if not self.answered and (all(p.seconds is not None for p in batch.places) or _is_one_scene(batch.images)):
                self._require_no_shuffling()
            yield batch
        if self._skips > _WARNED_FRAMES:
            warnings.warn(f"skipped {self.unreadable:,} unreadable frames in all", stacklevel=1)

    def _usual_batch_size(self, place: Place, image: Tensor) -> int:
        if self.task is None:
            self._try(place, image)
        return BATCH_SIZE if self.task == CLASSIFICATION else 1

    def _try(self, place: Place, image: Tensor) -> None:
        if self._shape is None or (image.shape != self._shape and self.task == CLASSIFICATION):
            task = task_of(self.method, self._trial(place, image))
            if self.task is None:
                self._take(task)
            self._shape, self._shifts = image.shape, inspect(self.method, image[None]).get("shifts")

    def _trial(self, place: Place, image: Tensor) -> Any:
        try:
            return try_method(self.method, {place.file or "the frames": image[None]})
        except ShiftplugError as error:
            may_be_size = not self.preprocessing.size and (self.task in (None, CLASSIFICATION) or error.__cause__)
            resizing = "; if it needs one size, give it with --size" if may_be_size else ""
            raise ShiftplugError(f"{error}{resizing}") from error

    def _skip(self, error: UnreadableFrame) -> None:
        self.unreadable, self._skips = self.unreadable + error.count, self._skips + 1
        if self._skips <= _WARNED_FRAMES:
            further = "; further ones are only counted" * (self._skips == _WARNED_FRAMES)
            warnings.warn(f"{error}; skipped{further}", stacklevel=1)

    def answer(self, batch: Batch) -> list[Any]:
        """A row for each frame, of the task's kind. The method adapts to the batch."""
        rows = self._classes(batch) if self.task == CLASSIFICATION else self._masks_or_boxes(batch)
        self.answered += len(rows)
        return rows

    def _masks_or_boxes(self, batch: Batch) -> list[Any]:
        seconds, rows, answers = {"reading": batch.seconds}, [], []
        fewer = f"lower --batch-size from {len(batch.images)}, or " * (len(batch.images) > 1)
        with explain_out_of_memory(f"{fewer}give a smaller --size"):
            images = batch.images.to(device_of(self.method))
            try:
                found, seconds["method"] = _timed(self.method, images, _logits_or_boxes)
            except (RuntimeError, ValueError, AssertionError):
                self._trial(batch.places[0], images[0])  # it names a size that the model cannot take
                raise
            untouched = found
            if self.source is not None:
                untouched, seconds["source"] = _timed(self.source, images, _logits_or_boxes)
            details = inspect(self.method, images)
            for row, place in enumerate(batch.places):
                reading = self._read(batch, row, found[row], untouched[row])
                rows.append(_row(place, reading.columns, details, row))
                answers.append(reading.answers)
        if self.log is not None:
            self._record(self.log, batch, answers, seconds, details)
        return rows

    def _read(self, batch: Batch, row: int, found: Any, untouched: Any) -> dense.Reading:
        place, size = batch.places[row], batch.sizes[row]
        for values in [found] if self.task == SEGMENTATION else found.values():
            _refuse_nan(values, place)
        if self.task == DETECTION:
            played, least = batch.images.shape[2:], dense.THRESHOLD if self.threshold is None else self.threshold
            return dense.read_boxes(
                found, untouched, (played[0], played[1]), size, least, self._name, every=self._every_box
            )
        reading = dense.read_mask(found[None], untouched[None], size, self._name)
        if self.masks is not None:
            file = self.masks.write(self.answered + row, place, reading.columns["mask"], len(found))
            reading.columns["mask_file"] = file
        return reading

    def _name(self, label: int) -> str:
        return self.classes[label] if 0 <= label < len(self.classes) else str(label)

    def _classes(self, batch: Batch) -> list[Any]:
        seconds = {"reading": batch.seconds}
        with explain_out_of_memory(f"lower --batch-size from {len(batch.images)}, or give a smaller --size"):
            images = batch.images.to(device_of(self.method))
            views = None if self.log is None else self._second_views(images)  # before the state moves on
            scores, seconds["method"] = _timed(self.method, images, _scores)
            source_scores = scores
            if self.source is not None:
                source_scores, seconds["source"] = _timed(self.source, images, _scores)
            details = inspect(self.method, images)
        _refuse_nan(scores, batch.places[0])
        labels, source_labels = scores.argmax(1).tolist(), source_scores.argmax(1).tolist()
        confidences = self._confidences(scores)
        if self.log is not None and views is not None:
            answers = list(map(Answers, labels, source_labels, *views, confidences, self._confidences(source_scores)))
            self._record(self.log, batch, answers, seconds, details)
        columns = (
            {
                "label": label,
                "class": self._name(label),
                "confidence": round(confidence, 4),
                "source_label": source_label,
            }
            for label, confidence, source_label in zip(labels, confidences, source_labels, strict=True)
        )
        return [_row(batch.places[row], each, details, row) for row, each in enumerate(columns)]

    def subject(self, data: str) -> Subject:
        made_by = getattr(self.method, "provenance", {})
        name, model = made_by.get("method", type(self.method).__name__), made_by.get("model", {}).get("spec", "")
        task = self.task or CLASSIFICATION
        return Subject(data, name, short_path(model), self.classes, self.source is not None, self.unreadable, task.name)

    def _second_views(self, images: Tensor) -> tuple[list[int], list[int]]:
        view = second_view(images)
        with torch.no_grad():
            methods = filter(None, (self.method, self.source))
            labels = [class_scores(each, each.predict(view)).argmax(1).tolist() for each in methods]
        return labels[0], labels[-1]

    def _confidences(self, scores: Tensor) -> list[float]:
        """The probability of each answer. A model that ends in a softmax or a sigmoid has given it already."""
        form = self.classifier and self.classifier.output_form
        if form and not form.binary and form.ending != "logits":
            return scores.amax(1).tolist()
        multi_label = form and not form.binary and says_multi_label(self.method)
        return (scores.sigmoid() if multi_label else scores.softmax(1)).amax(1).tolist()

    def _record(
        self,
        log: DriftLog,
        batch: Batch,
        answers: Sequence[Answers | DenseAnswers],
        seconds: dict[str, float],
        details: dict[str, Any],
    ) -> None:
        before, self._shifts = self._shifts, details.get("shifts")
        counted = None if self._shifts is None else max(int(self._shifts) - int(before or 0), 0)
        prompted, summary = details.get("prompted"), str(details.get("summary", ""))
        log.add(batch.places, batch.images, answers, seconds, prompted=prompted, summary=summary, method_shifts=counted)


def _row(place: Place, columns: dict[str, Any], details: dict[str, Any], row: int) -> dict[str, Any]:
    domains = details.get("image_domains")
    domain = None if domains is None or domains[row] is None else int(domains[row])
    seconds = None if place.seconds is None else round(place.seconds, 6)
    return {"file": place.file, "frame": place.number, **columns, "domain": domain, "time": seconds}


def _is_one_scene(images: Tensor) -> bool:
    small = F.adaptive_avg_pool2d(images, 8).flatten(1)  # without the noise, and small motions
    return len(small) > 2 and bool(small.diff(dim=0).square().mean(1).median().sqrt() <= _SAME_SCENE * small.std())


def _refuse_nan(values: Tensor, place: Place) -> None:
    if values.isnan().any():
        raise ShiftplugError(f"the model's output is NaN at frame {place.number}; check its weights")


def _scores(method: Method, answer: Tensor) -> Tensor:
    return class_scores(method, answer).float().cpu()


def _logits_or_boxes(method: Method, answer: Any) -> Any:
    if not isinstance(answer, Tensor):
        kinds = {"boxes": torch.float32, "scores": torch.float32, "labels": torch.long}
        return [{key: found[key].to("cpu", kind) for key, kind in kinds.items()} for found in answer]
    form = getattr(getattr(method, "model", None), "output_form", None) or OutputForm(binary=answer.shape[1] == 1)
    return form.to_logits(answer.float().cpu())


def _timed(method: Method, images: Tensor, read: Callable[[Method, Any], Any]) -> tuple[Any, float]:
    if images.is_cuda:
        torch.cuda.synchronize(images.device)
    started = time.perf_counter()
    answer = read(method, detached(method(images)))
    return answer, time.perf_counter() - started
