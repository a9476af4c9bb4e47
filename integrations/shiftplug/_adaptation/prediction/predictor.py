"""Answers one batch after another, with the method and with the untouched model."""

import time
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from shiftplug._adaptation.evaluation.stream import count_outputs, device_of, inspect
from shiftplug._adaptation.method import Method, class_scores, is_method
from shiftplug._adaptation.prediction.source_model import source_of
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.runtime import explain_out_of_memory
from shiftplug._data.frames.batches import Batch, batches_of
from shiftplug._data.frames.frame import Frame, UnreadableFrame
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._models.classifier import Classifier
from shiftplug._models.outputs import says_multi_label
from shiftplug._reports.drift.evidence import Answers, second_view
from shiftplug._reports.drift.log import DriftLog
from shiftplug._reports.drift.page import Subject

Row = TypedDict(
    "Row",
    {
        "file": str | None,
        "frame": int,
        "label": int,
        "class": str,
        "confidence": float,
        "source_label": int,
        "domain": int | None,
    },
)

_WARNED_FRAMES = 20  # a broken camera would otherwise fill a log


class Predictor:
    """With a `log`, it also gathers what the drift report needs."""

    def __init__(self, method: Method, model: nn.Module | None, log: DriftLog | None) -> None:
        if not is_method(method):
            raise ShiftplugError("predict takes a method; for a plain model, use adapt('source', model)")
        self.method, self.source, self.log = method, source_of(method, model), log
        modules = (*method.modules(), *(() if model is None else model.modules()))
        self.classifier = next((module for module in modules if isinstance(module, Classifier)), None)
        self.preprocessing = self.classifier.preprocessing if self.classifier else Preprocessing()
        self.preprocessing.resize(torch.zeros(1, 3, 8, 8))  # its slow import is not the first frame's time
        self.classes = (self.classifier and self.classifier.classes) or []
        self.unreadable = 0
        self._shape: torch.Size | None = None
        self._shifts: int | None = None

    def batches(self, frames: Iterable[Frame], size: int | None, taken: int = 0) -> Iterator[Batch]:
        """The model has been tried on the shape of each batch."""
        for batch in batches_of(frames, size, self._skip, taken):
            if batch.images.shape[1:] != self._shape:
                try:
                    count_outputs(self.method, {batch.places[0].file or "the frames": batch.images[:1]})
                except ShiftplugError as error:
                    resizing = "" if self.preprocessing.size else "; if it needs one size, give it with --size"
                    raise ShiftplugError(f"{error}{resizing}") from error
                self._shape, self._shifts = batch.images.shape[1:], inspect(self.method, batch.images[:1]).get("shifts")
            yield batch
        if self.unreadable > _WARNED_FRAMES:
            warnings.warn(f"skipped {self.unreadable:,} unreadable frames in all", stacklevel=1)

    def _skip(self, error: UnreadableFrame) -> None:
        self.unreadable += 1
        if self.unreadable <= _WARNED_FRAMES:
            further = "; further ones are only counted" * (self.unreadable == _WARNED_FRAMES)
            warnings.warn(f"{error}; skipped{further}", stacklevel=1)

    def answer(self, batch: Batch) -> list[Row]:
        """The method adapts to the batch."""
        seconds = {"reading": batch.seconds}
        with explain_out_of_memory(f"lower --batch-size from {len(batch.images)}, or give a smaller --size"):
            images = batch.images.to(device_of(self.method))
            views = None if self.log is None else self._second_views(images)  # before the state moves on
            scores, seconds["method"] = _timed_scores(self.method, images)
            source_scores = scores
            if self.source is not None:
                source_scores, seconds["source"] = _timed_scores(self.source, images)
            details = inspect(self.method, images)
        if scores.isnan().any():
            raise ShiftplugError(f"the model's output is NaN at frame {batch.places[0].number}; check its weights")
        labels, source_labels = scores.argmax(1).tolist(), source_scores.argmax(1).tolist()
        confidences = self._confidences(scores)
        if self.log is not None and views is not None:
            answers = list(map(Answers, labels, source_labels, *views, confidences, self._confidences(source_scores)))
            self._record(self.log, batch, answers, seconds, details)
        domains = details.get("image_domains")
        columns = batch.places, labels, confidences, source_labels
        return [
            {
                "file": place.file,
                "frame": place.number,
                "label": label,
                "class": self.classes[label] if label < len(self.classes) else str(label),
                "confidence": round(confidence, 4),
                "source_label": source_label,
                "domain": None if domains is None or domains[row] is None else int(domains[row]),
            }
            for row, (place, label, confidence, source_label) in enumerate(zip(*columns, strict=True))
        ]

    def subject(self, data: str) -> Subject:
        made_by = getattr(self.method, "provenance", {})
        name, model = made_by.get("method", type(self.method).__name__), made_by.get("model", {}).get("spec", "")
        return Subject(data, name, model, self.classes, self.source is not None, self.unreadable)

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
        self, log: DriftLog, batch: Batch, answers: list[Answers], seconds: dict[str, float], details: dict[str, Any]
    ) -> None:
        before, self._shifts = self._shifts, details.get("shifts")
        counted = None if self._shifts is None else max(int(self._shifts) - int(before or 0), 0)
        prompted, summary = details.get("prompted"), str(details.get("summary", ""))
        log.add(batch.places, batch.images, answers, seconds, prompted=prompted, summary=summary, method_shifts=counted)


def _timed_scores(method: Method, images: Tensor) -> tuple[Tensor, float]:
    if images.is_cuda:
        torch.cuda.synchronize(images.device)
    started = time.perf_counter()
    scores = class_scores(method, method(images).detach()).float().cpu()
    return scores, time.perf_counter() - started
