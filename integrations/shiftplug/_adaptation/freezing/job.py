"""From a method to a checked file."""

import copy
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from shiftplug._adaptation.freezing import check
from shiftplug._adaptation.freezing.export import (
    OneFrameDetector,
    as_onnx,
    as_pt2,
    check_exportable,
    check_exportable_detector,
    quietly,
)
from shiftplug._adaptation.state import shareable
from shiftplug._core.errors import ShiftplugError, memory_failure, one_line
from shiftplug._core.files import write_atomically
from shiftplug._core.records import json_safe
from shiftplug._data.sample import sample_images
from shiftplug._models.classifier import Classifier
from shiftplug._models.deployed.network import BOX_OUTPUTS
from shiftplug._models.outputs import OutputForm
from shiftplug._models.tasks.choice import CLASSIFICATION, DETECTION, SEGMENTATION
from shiftplug._models.tasks.task import Task

FORMAT = "shiftplug.frozen"
VERSION = 1
DENSE_VERSION = 2  # of a segmenter's or a detector's file, which also has a task


class Method(Protocol):
    """What is needed of `shiftplug.Method`, which imports this folder."""

    model: Classifier
    provenance: dict[str, Any]
    batches: int
    _shape: tuple[int, ...]

    def freeze(self, *, domain: int | None, prompt_only: bool) -> nn.Module: ...
    def frozen_examples(self, shape: tuple[int, ...]) -> list[Tensor]: ...


@dataclass(frozen=True)
class Written:
    shape: tuple[int, ...]  # of one image
    batch: int | None  # None if it is free
    outputs: dict[str, tuple[int, ...]]  # the shape of each, for one image
    size: int  # in bytes
    difference: float  # from the frozen module


@dataclass(frozen=True)
class _Export:
    """What a file holds, and how it is checked. The task decides both."""

    module: nn.Module
    output: str  # "logits", "probabilities", "boxes" or "prompted"
    difference: Callable[[Callable[[Tensor], Any], nn.Module, Tensor], float]  # one of those in `check`
    batch: int | None = None  # None if it is free
    keys: Sequence[str] = ()  # of the answer, if it is a dict

    def output_shapes(self, answer: Any) -> dict[str, tuple[int, ...]]:
        return {name: tuple(each.shape[1:]) for name, each in (answer if self.keys else {self.output: answer}).items()}


def write_frozen(
    method: Method,
    out: Path,
    *,
    size: tuple[int, int] | None,
    data: str | None,
    domain: int | None,
    prompt_only: bool,
    note: Callable[[str], None],
) -> Written:
    """For images of `size`, or else of the size that the method met. It is checked on some of `data`, if given."""
    suffix, frozen = out.suffix.lower(), method.freeze(domain=domain, prompt_only=prompt_only)
    check_exportable(frozen, suffix)
    shape = _shape(method, size)
    task, form = _task_and_form(method.model, shape)
    export = _Export(frozen, "prompted", check.largest_difference) if prompt_only else _with_model(frozen, task, form)
    count = check.IMAGES if task == CLASSIFICATION else check.FRAMES
    images = check.generated_images(shape, count)
    if data is not None:
        images = torch.cat([images, _sample(data, method.model, shape, count, task)])
    example = images[: export.batch or 2]  # two leave the batch size free
    with torch.no_grad():
        answer = export.module(example)

    metadata = _metadata(method, shape, task) | {"output": export.output, "domain": domain}
    if not method.batches:
        note("The state has met no images, so nothing that was learned is in the file")
    note("Exporting and checking; this can take a minute or two")
    if method.batches and domain is None:
        images = torch.stack([*images, *method.frozen_examples(shape)])
    with _exporting(suffix, export.output):
        content = _content(export, example, suffix, json_safe(metadata))
        difference = export.difference(check.runner(content, suffix), export.module, images)
    write_atomically(out, content)
    return Written(shape, export.batch, export.output_shapes(answer), len(content), difference)


def _task_and_form(model: Classifier, shape: tuple[int, ...]) -> tuple[Task, OutputForm]:
    """If the model does not know both yet, it is run on blank images."""
    task, form = model.task, model.output_form
    if task and form:
        return task, form
    found = model.find_task_and_form(model.blank_images(shape))
    return found or (task or CLASSIFICATION, model.output_form or OutputForm())


def _with_model(frozen: nn.Module, task: Task, form: OutputForm) -> _Export:
    if task == DETECTION:
        check_exportable_detector(frozen)
        return _Export(OneFrameDetector(frozen), "boxes", check.box_difference, batch=1, keys=BOX_OUTPUTS)
    output = "logits" if form.ending == "logits" else "probabilities"
    if task == SEGMENTATION:
        return _Export(frozen, output, partial(check.mask_difference, ending=form.ending))
    return _Export(frozen, output, check.largest_difference)


def _shape(method: Method, size: tuple[int, int] | None) -> tuple[int, ...]:
    met, usual = method._shape, method.model.preprocessing
    if not (sides := size or met[1:] or usual.size):
        raise ShiftplugError("the state has met no images, and the model has no size of its own; give --size")
    return (met[0] if met else usual.channels or 3, *sides)


def _sample(data: str, model: Classifier, shape: tuple[int, ...], count: int, task: Task) -> Tensor:
    """Brought to the file's `shape`, as its metadata says."""
    model, sized = copy.copy(model), replace(model.preprocessing, size=(shape[1], shape[2]), channels=shape[0])
    model.preprocessing = sized if task == CLASSIFICATION else sized.uncropped()
    images = sample_images(data, model, count)
    if images.shape[1] != shape[0]:
        raise ShiftplugError(f"the images of {data} have {images.shape[1]} channels, and the file takes {shape[0]}")
    return images


def _metadata(method: Method, shape: tuple[int, ...], task: Task) -> dict[str, Any]:
    """It has no mean and no std: they are in the graph, and must not be applied twice."""
    dense, own = task != CLASSIFICATION, method.model.preprocessing
    resizing = {
        key: value for key, value in asdict(own.uncropped() if dense else own).items() if key not in ("mean", "std")
    }
    return {
        "format": FORMAT,
        "version": DENSE_VERSION if dense else VERSION,
        **({"task": task.name} if dense else {}),
        "method": method.provenance["method"],
        "preprocessing": resizing | {"size": list(shape[1:]), "channels": shape[0], "layout": "NCHW", "range": [0, 1]},
        "classes": method.model.classes,
        "provenance": shareable(method.provenance) | {"batches": method.batches, "shiftplug": version("shiftplug")},
    }


def _content(export: _Export, example: Tensor, suffix: str, metadata: dict[str, Any]) -> bytes:
    if suffix != ".onnx":
        return as_pt2(export.module, example, metadata)
    texts = {key: each if isinstance(each, str) else json.dumps(each) for key, each in metadata.items()}
    return as_onnx(export.module, example, export.keys or [export.output], texts)


@contextmanager
def _exporting(suffix: str, output: str) -> Iterator[None]:
    try:
        with quietly():
            yield
    except Exception as error:  # a model may fail to export in any way
        if isinstance(error, ShiftplugError) or memory_failure(error):
            raise
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        way_out = "upgrade torch" if output == "prompted" else "try the other format, or --prompt-only for a prompt"
        raise ShiftplugError(f"it cannot be exported as {suffix}; {way_out} ({one_line(cause)})") from error
