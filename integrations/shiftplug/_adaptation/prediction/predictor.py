"""`predict`: a row for each frame of a stream that has no labels, with the method and with the source model."""

import copy
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from shiftplug._adaptation import inference
from shiftplug._adaptation.baselines.source import Source
from shiftplug._adaptation.inference import classifier_in, device_of, inspect, is_one_scene, timed, try_method
from shiftplug._adaptation.method import Method, class_scores, is_method, require_labels, task_of
from shiftplug._adaptation.prediction import dense
from shiftplug._adaptation.prediction.output import MaskFolder
from shiftplug._core.errors import ShiftplugError, whole_number
from shiftplug._core.files import PathLike, check_writable
from shiftplug._core.paths import short_path
from shiftplug._core.runtime import choose_device, explain_out_of_memory
from shiftplug._data.frames.frame import BATCH_SIZE, Batch, Frame, Place, UnreadableFrame, batches_of
from shiftplug._data.frames.sources import Playlist, frames_in
from shiftplug._data.frames.video import Stream
from shiftplug._data.parts import ReadOptions
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._models.classifier import describe_model
from shiftplug._models.norm_layers import use_stored_statistics
from shiftplug._models.outputs import OutputForm, says_multi_label
from shiftplug._models.tasks import CLASSIFICATION, DETECTION, SEGMENTATION, Task, detached
from shiftplug._reports.drift.log import DriftLog, Predictions, Watch
from shiftplug._reports.drift.page import Subject, check_page_name, write_page
from shiftplug._reports.records import Gain

_THRESHOLD = 0.5  # the default least score of a box
_WARNED_FRAMES = 20  # a broken camera would otherwise fill a log


def predict(
    method: Method,
    frames: PathLike | Iterable[Any],
    *,
    batch_size: int | None = None,
    limit: int | None = None,
    report: PathLike | None = None,
    model: nn.Module | None = None,
    pixel_range: Sequence[float] | None = None,
    device: str | torch.device | None = None,
    masks: PathLike | None = None,
    threshold: float | None = None,
    report_pictures: bool = False,
    allow_ordered: bool = False,
    bgr: bool = False,
    live: bool | None = None,
) -> Iterator[dict[str, Any]]:
    """Predict each frame of a stream that has no labels, and adapt to it. Frames are read as you loop over the result.

    The method goes on from its present state, and is left adapted. An unreadable frame is skipped, with a warning.

    Args:
        method: What `adapt` returned.
        frames: The path of a video, an image or a folder; a stream, such as "rtsp://camera/1", "/dev/video0" or "-"
            for standard input; or any iterable, such as a DataLoader or an endless generator. Its items are paths,
            PIL images, arrays, CHW tensors, batches of those, or pairs or dicts that hold them. Labels are ignored.
            Frames are resized as `model.preprocessing` asks.
        batch_size: Frames that are predicted together. Left out, 16, or 1 for a segmenter, a detector or a stream;
            but frames that come in batches stay in them.
        limit: The most frames to take.
        report: Where to write the drift report, an HTML page, when the loop ends.
        model: The source model, for `source_label`. Left out, it is rebuilt from the method's copy.
        pixel_range: The values of black and white, for images that are not bytes, such as (0, 4095).
        device: Where to move the method. Left out, it stays where it is.
        masks: For a segmenter: a folder in which to write each mask as a PNG.
        threshold: For a detector: the least score of a box. Left out, 0.5.
        report_pictures: Show small pictures of some frames in the report.
        allow_ordered: Run a method that needs shuffled batches, such as `tent`, on a video or on frames of one scene.
        bgr: Arrays and tensors have OpenCV's order of channels. Files and PIL images are not affected.
        live: Whether a stream drops the frames that come too fast, and reconnects. Left out, it does, unless it is a
            pipe or states its length.

    Returns:
        An iterator of dicts, one for each frame, with "file", "frame", "time" and "domain". A classifier's also have
        "label", "class", "confidence" and "source_label". A segmenter's have "mask" (H, W), "mask_file", "confidence"
        and "changed". A detector's have "boxes", "scores", "labels", "classes" and "changed". Masks and boxes are in
        the frame's own pixels.

    Example:
        >>> rows = list(shiftplug.predict(shiftplug.adapt("source", model), "photos/test/bee"))
        >>> len(rows), rows[1]["file"], rows[1]["frame"]
        (4, 'photos/test/bee/004.png', 1)
    """
    options = PredictOptions(
        batch_size=batch_size,
        limit=limit,
        report=report,
        report_pictures=report_pictures,
        masks=masks,
        threshold=threshold,
        allow_ordered=allow_ordered,
    )
    if report is not None:
        check_writable(report)
        check_page_name(report)
    if device is not None and is_method(method):
        method.to(choose_device(device))
    ends = ReadOptions(pixel_range=pixel_range).black_and_white
    playlist = Playlist([frames] if isinstance(frames, str | os.PathLike) else [], ends, streams=True, live=live)
    folder = None if masks is None else MaskFolder(masks, playlist.paths, replaces=False)
    predictor = Predictor(method, model, options, lambda _: folder, ordered=playlist.is_ordered)
    stream = frames_in(playlist if playlist.parts else frames, predictor.preprocessing, ends, bgr=bgr, ahead=True)

    def rows() -> Iterator[dict[str, Any]]:
        try:
            for batch in predictor.batches(islice(stream, limit), batch_size):
                yield from predictor.predict(batch)
        finally:
            if playlist.stream:
                playlist.stream.close()
            predictor.write_report(playlist.name, playlist.stream)

    return rows()


@dataclass(frozen=True, kw_only=True)
class PredictOptions:
    """The arguments that `predict` and its command share."""

    batch_size: int | None = None
    limit: int | None = None
    report: PathLike | None = None
    report_pictures: bool = False
    masks: PathLike | None = None
    threshold: float | None = None
    allow_ordered: bool = False

    def __post_init__(self) -> None:
        for name, count in (("batch size", self.batch_size), ("limit", self.limit)):
            if count is not None:
                whole_number(name, count)
        least = _THRESHOLD if self.threshold is None else self.threshold
        if isinstance(least, bool) or not (isinstance(least, int | float) and 0 <= least <= 1):
            raise ShiftplugError(f"threshold is the least score of a box, from 0 to 1, not {least!r}")


class Predictor:
    """With the option `report`, it also gathers what the drift report needs.

    `on_task` is called once, as soon as the task is known, and before any frame is predicted. It may refuse the task,
    and gives the folder for a segmenter's masks. `ordered` says that the frames are known not to be shuffled.
    With `every_box`, a detector's rows also have the boxes under the default threshold.
    """

    def __init__(
        self,
        method: Method,
        model: nn.Module | None,
        options: PredictOptions,
        on_task: Callable[[Task], MaskFolder | None],
        *,
        ordered: bool,
        every_box: bool = False,
    ) -> None:
        if not is_method(method):
            raise ShiftplugError("predict takes a method; for a plain model, use adapt('source', model)")
        self.method, self.source, self.options = method, _source_of(method, model), options
        self._on_task, self._ordered, self._every_box = on_task, ordered, every_box
        self.classifier = classifier_in(nn.ModuleList([method] if model is None else [method, model]))
        self.preprocessing = self.classifier.preprocessing if self.classifier else Preprocessing()
        self.classes = (self.classifier and self.classifier.classes) or []
        self.log = None if options.report is None else DriftLog(pictures=options.report_pictures)
        self.watch, self._provenance = Watch(), getattr(method, "provenance", {})
        self._method_name = self._provenance.get("method", type(method).__name__)
        self.task: Task | None = None
        self.masks: MaskFolder | None = None
        self.predicted = self.unreadable = self._skips = 0
        self._tried: Tensor | None = None  # the latest frame that the model was tried on
        if (task := self._task_before_any_frame()) is not None:
            self._set_task(task)
            self.preprocessing = self.preprocessing if task == CLASSIFICATION else self.preprocessing.uncropped()

    def _task_before_any_frame(self) -> Task | None:
        """A model that has a size is tried, since its task says whether frames may be cropped to that."""
        stated = self.classifier.task if self.classifier else None
        if stated is None and self.preprocessing.size:
            with suppress(ShiftplugError):  # the first frame reports it
                blank = torch.zeros(1, self.preprocessing.channels or 3, *self.preprocessing.size)
                return task_of(self.method, try_method(self.method, {"": blank}))
        return stated

    def _set_task(self, task: Task) -> None:
        if self.options.threshold is not None and task != DETECTION:
            raise ShiftplugError(f"threshold is for a detector's boxes, and this model's task is {task.name}")
        if self.options.masks is not None and task != SEGMENTATION:
            raise ShiftplugError(f"this model's task is {task.name}, so it gives no masks; leave out masks (--masks)")
        self.task, self.masks = task, self._on_task(task)
        if self._ordered:
            self._check_ordered_frames()

    def _check_ordered_frames(self) -> None:
        needs = self.task == CLASSIFICATION and getattr(self.method, "needs_shuffled_batches", False)
        if needs and not self.options.allow_ordered:
            inference.refuse_ordered(self._method_name)

    def batches(self, frames: Iterable[Frame], size: int | None, taken: int = 0) -> Iterator[Batch]:
        """The model has been tried on the first batch, and a classifier on each shape."""
        for batch in batches_of(frames, size, self._skip, taken, self._default_batch_size):
            self._meet(batch.places[0], batch.images[0])
            if not self.predicted and (all(p.seconds is not None for p in batch.places) or is_one_scene(batch.images)):
                self._check_ordered_frames()
            yield batch
        if self._skips > _WARNED_FRAMES:
            warnings.warn(f"skipped {self.unreadable:,} unreadable frames in all", stacklevel=1)

    def _default_batch_size(self, place: Place, image: Tensor) -> int:
        if self.task is None:
            self._meet(place, image)
        return BATCH_SIZE if self.task == CLASSIFICATION else 1

    def _meet(self, place: Place, image: Tensor) -> None:
        if self._tried is None or (image.shape != self._tried.shape and self.task == CLASSIFICATION):
            task = task_of(self.method, self._try(place, image))
            if self.task is None:
                self._set_task(task)
            self._tried = image.clone()
            require_labels(self.method, image[None])  # before any file is replaced

    def _try(self, place: Place, image: Tensor) -> Any:
        try:
            return try_method(self.method, {place.file or "the frames": image[None]})
        except ShiftplugError as error:
            may_be_size = not self.preprocessing.size and (self.task in (None, CLASSIFICATION) or error.__cause__)
            resizing = "; if it needs one size, give it with --size" if may_be_size else ""
            raise ShiftplugError(f"{error}{resizing}") from error

    def _skip(self, error: UnreadableFrame, count: int) -> None:
        self.unreadable, self._skips = self.unreadable + count, self._skips + 1
        if self._skips <= _WARNED_FRAMES:
            further = "; further ones are only counted" if self._skips == _WARNED_FRAMES else ""
            warnings.warn(f"{error}; skipped{further}", stacklevel=1)

    def predict(self, batch: Batch) -> list[dict[str, Any]]:
        """A row for each frame. The method adapts to the batch."""
        seconds, shifts = {"reading": batch.seconds}, getattr(self.method, "shifts", None)
        fewer = f"lower --batch-size from {len(batch.images)}, or " if len(batch.images) > 1 else ""
        with explain_out_of_memory(f"{fewer}give a smaller --size"):
            images = batch.images.to(device_of(self.method))
            try:
                output, seconds["method"] = timed(partial(self._output, self.method, images), images.device)
            except (RuntimeError, ValueError, AssertionError):
                self._try(batch.places[0], images[0])  # it names a size that the model cannot take
                raise
            source = output
            if self.source is not None:
                source, seconds["source"] = timed(partial(self._output, self.source, images), images.device)
            inference.check_not_nan(output, f"at frame {batch.places[0].number}")
            if self.task == CLASSIFICATION:
                readings = self._read_classes(output, source)
            else:
                readings = [self._read_frame(batch, row, output[row], source[row]) for row in range(len(images))]
        if self.log is not None:
            watched = self.watch.observe(self.method, shifts, images, dense=self.task != CLASSIFICATION)
            predictions = [reading.predictions for reading in readings]
            self.log.add(batch.places, batch.images, predictions, seconds, *watched, partial(inspect, self.method))
        self.predicted += len(readings)
        domains = getattr(self.method, "image_domains", None) or [None] * len(readings)
        return [
            {"file": at.file, "frame": at.number, **reading.columns}
            | {"domain": domain, "time": at.seconds and round(at.seconds, 6)}
            for at, reading, domain in zip(batch.places, readings, domains, strict=False)
        ]

    def _output(self, method: Method, images: Tensor) -> Any:
        """On the CPU: class scores, a map of logits, or boxes."""
        output = detached(method(images))
        if self.task == CLASSIFICATION:
            return class_scores(method, output).float().cpu()
        if self.task == DETECTION:
            kinds = {"boxes": torch.float32, "scores": torch.float32, "labels": torch.long}
            return [{key: found[key].to("cpu", kind) for key, kind in kinds.items()} for found in output]
        form = getattr(getattr(method, "model", None), "output_form", None) or OutputForm(binary=output.shape[1] == 1)
        return form.to_logits(output.float().cpu())

    def _read_classes(self, scores: Tensor, source: Tensor) -> list[dense.Reading]:
        labels, readings = [each.argmax(1).tolist() for each in (scores, source)], []
        for label, source_label, confidence in zip(*labels, self._confidences(scores), strict=True):
            columns = {"label": label, "class": self._name(label), "confidence": round(confidence, 4)}
            words, source_words = (dense.worded(self._name(each)) for each in (label, source_label))
            predictions = Predictions(words, source_words, float(label != source_label))
            readings.append(dense.Reading(columns | {"source_label": source_label}, predictions))
        return readings

    def _confidences(self, scores: Tensor) -> list[float]:
        """The probability of each prediction. A model that ends in a softmax or a sigmoid has given it already."""
        form = self.classifier and self.classifier.output_form
        if form and not form.binary and form.ending != "logits":
            return scores.amax(1).tolist()
        multi_label = form and not form.binary and says_multi_label(self.method)
        return (scores.sigmoid() if multi_label else scores.softmax(1)).amax(1).tolist()

    def _read_frame(self, batch: Batch, row: int, output: Any, source: Any) -> dense.Reading:
        if self.task == DETECTION:
            least = _THRESHOLD if self.options.threshold is None else self.options.threshold
            sizes = batch.images.shape[2:], batch.sizes[row]
            return dense.read_boxes(output, source, *sizes, least, self._name, every=self._every_box)
        reading = dense.read_mask(output[None], source[None], batch.sizes[row], self._name)
        if self.masks is not None:
            mask, place = reading.columns["mask"], batch.places[row]
            reading.columns["mask_file"] = self.masks.write(self.predicted + row, place, mask, len(output))
        return reading

    def _name(self, label: int) -> str:
        return self.classes[label] if 0 <= label < len(self.classes) else str(label)

    def gain(self) -> Gain | None:
        """What the method's labels say of the stream so far, if it has any."""
        found = None if self._tried is None else inspect(self.method, self._tried[None]).get("gain")
        return found if isinstance(found, Gain) else None

    def write_report(self, data: str, stream: Stream | None) -> None:
        if self.options.report is None or self.log is None or not self.log.frames:
            return
        model = short_path(self._provenance.get("model", {}).get("spec", ""))
        task, losses = self.task or CLASSIFICATION, stream.losses if stream else None
        adapts = self.source is not None
        subject = Subject(data, self._method_name, model, adapts, self.unreadable, task.name, self.gain(), losses)
        write_page(self.log, subject, self.options.report)


def _source_of(method: Method, model: nn.Module | None) -> Method | None:
    """The method `source` on the model that `method` began with; or None if `method` is just that."""
    if type(method) in (Source, Method):
        return None
    began_with = getattr(method, "provenance", {}).get("model", {}).get("sha256")
    if model is not None:
        if began_with not in (None, describe_model(model)["sha256"]):
            raise ShiftplugError("the method began with other weights than model has; give the model it was made of")
        return Source(model).to(device_of(method))
    if isinstance(method, Method):  # its copy of the model, with the first weights and the stored statistics
        own, first = copy.deepcopy(method.model), method._initial or method.state_dict()
        with suppress(RuntimeError):  # it has gained or lost layers, which its hash shows
            own.load_state_dict({key.removeprefix("model."): first[key] for key in first if key.startswith("model.")})
        use_stored_statistics(own)
        if (source := Source(own)).provenance["model"]["sha256"] == began_with:
            return source
    raise ShiftplugError("source_label needs the untouched model, and this method no longer has it; give it as model=")
