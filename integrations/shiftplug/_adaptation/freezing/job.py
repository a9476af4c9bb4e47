"""From a method to a checked file."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from shiftplug._adaptation.freezing.check import IMAGES, generated_images, largest_difference, runner
from shiftplug._adaptation.freezing.onnx_export import as_onnx
from shiftplug._adaptation.freezing.programs import as_pt2, quietly
from shiftplug._adaptation.freezing.stand_ins import check_exportable
from shiftplug._core.errors import ShiftplugError, memory_failure, one_line
from shiftplug._core.files import write_atomically
from shiftplug._core.records import json_safe
from shiftplug._data.sample import sample_images
from shiftplug._models.classifier import Classifier
from shiftplug._models.outputs import OutputForm

FORMAT = "shiftplug.frozen"
VERSION = 1


class Method(Protocol):
    """What is needed of `shiftplug.Method`, which imports this folder."""

    model: Classifier
    provenance: dict[str, Any]
    batches: int
    _shape: tuple[int, ...]

    def freeze(self, *, domain: int | None, prompt_only: bool) -> nn.Module: ...


@dataclass(frozen=True)
class Written:
    shape: tuple[int, ...]  # of one image
    output: str
    output_shape: tuple[int, ...]  # for one image
    size: int  # in bytes
    difference: float  # from the frozen module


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
    images = _images(method, _shape(method, size), data)
    with torch.no_grad():
        answers = frozen(images)

    form = method.model.output_form or method.model.find_output_form(images[:2]) or OutputForm()
    output = "prompted" if prompt_only else "logits" if form.ending == "logits" else "probabilities"
    metadata = _metadata(method, images.shape[1:]) | {"output": output, "domain": domain}
    if not method.batches:
        note("The state has met no images, so nothing that was learned is in the file")
    note("Exporting and checking; this can take a minute or two")
    content, difference = _checked_content(frozen, images, suffix, output, json_safe(metadata))
    write_atomically(out, content)
    return Written(tuple(images.shape[1:]), output, tuple(answers.shape[1:]), len(content), difference)


def _shape(method: Method, size: tuple[int, int] | None) -> tuple[int, ...]:
    met, usual = method._shape, method.model.preprocessing
    if not (sides := size or met[1:] or usual.size):
        raise ShiftplugError("the state has met no images, and the model has no size of its own; give --size")
    return (met[0] if met else usual.channels or 3, *sides)


def _images(method: Method, shape: tuple[int, ...], data: str | None) -> Tensor:
    generated = generated_images(shape)
    if data is None:
        return generated
    own = sample_images(data, method.model, IMAGES)
    if own.shape[1:] != shape:
        given, wanted = (" x ".join(map(str, each)) for each in (own.shape[1:], shape))
        raise ShiftplugError(f"the images of {data} are {given}, and the file is for {wanted}; give --size")
    return torch.cat([own, generated])


def _metadata(method: Method, shape: tuple[int, ...]) -> dict[str, Any]:
    """It has no mean and no std: they are in the graph, and must not be applied twice."""
    resizing = {key: value for key, value in asdict(method.model.preprocessing).items() if key not in ("mean", "std")}
    return {
        "format": FORMAT,
        "version": VERSION,
        "method": method.provenance["method"],
        "preprocessing": resizing | {"size": list(shape[1:]), "channels": shape[0], "layout": "NCHW", "range": [0, 1]},
        "classes": method.model.classes,
        "provenance": method.provenance | {"batches": method.batches, "shiftplug": version("shiftplug")},
    }


def _checked_content(
    frozen: nn.Module, images: Tensor, suffix: str, output: str, metadata: dict[str, Any]
) -> tuple[bytes, float]:
    try:
        with quietly():
            if suffix == ".onnx":
                texts = {key: each if isinstance(each, str) else json.dumps(each) for key, each in metadata.items()}
                content = as_onnx(frozen, images[:2], output, texts)
            else:
                content = as_pt2(frozen, images[:2], metadata)
            return content, largest_difference(runner(content, suffix), frozen, images)
    except Exception as error:  # a model may fail to export in any way
        if isinstance(error, ShiftplugError) or memory_failure(error):
            raise
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        way_out = "upgrade torch" if output == "prompted" else "try the other format, or --prompt-only for a prompt"
        raise ShiftplugError(f"it cannot be exported as {suffix}; {way_out} ({one_line(cause)})") from error
