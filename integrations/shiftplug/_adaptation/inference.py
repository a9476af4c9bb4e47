"""Building and calling any method, with or without the base class. `evaluate` and `predict` share these."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shiftplug._adaptation.method import Method, adapt, class_scores
from shiftplug._core.errors import ShiftplugError, describe_error
from shiftplug._core.plugins.registry import registry
from shiftplug._models.batches import BatchShapeError
from shiftplug._models.classifier import Classifier

T = TypeVar("T")

# PyTorch's errors where a decoder joins feature maps of two scales, and halving a side has rounded it.
_UNEQUAL_MAPS = re.compile("at non-singleton dimension [23]|Sizes of tensors must match except in dimension 1")
_SAME_SCENE = 0.25  # the change from frame to frame, in standard deviations; unrelated images have about 1.4


@dataclass(frozen=True)
class MethodConfig:
    """A method with one value for each option that was given."""

    name: str
    options: Mapping[str, Any] = field(default_factory=dict)
    state: Path | None = None  # to continue from

    def build(self, model: nn.Module, seed: int, device: torch.device) -> Method:
        if self.state is None:
            return adapt(self.name, model, seed=seed, **self.options).to(device)
        return Method.load(self.state, model, **self.options).to(device)


def continuing_from(state: Path | None, configs: list[MethodConfig], model: nn.Module) -> list[MethodConfig]:
    """`configs`, with those of the method that was saved in `state` set to continue from it."""
    if state is None:
        return configs
    saved = Method.load(state, model).provenance["method"]
    continued = {config.name for config in configs if registry().select("method", config.name).name == saved}
    if not continued:
        raise ShiftplugError(f"{state} is a state of {saved}, which --method does not name")
    return [replace(config, state=state) if config.name in continued else config for config in configs]


def device_of(method: Method) -> torch.device:
    return next((t.device for t in [*method.parameters(), *method.buffers()]), torch.device("cpu"))


def classifier_in(module: nn.Module) -> Classifier | None:
    """The model that `load_model` returned, if `module` holds one."""
    return next((each for each in module.modules() if isinstance(each, Classifier)), None)


def inspect(method: Method, images: Tensor) -> dict[str, Any]:
    """A method need not have `inspect`."""
    return method.inspect(images.to(device_of(method))) if hasattr(method, "inspect") else {}


def with_class_scores(method: Method, output: Any) -> Any:
    """A binary model's one output becomes two. Boxes stay as they are."""
    return class_scores(method, output) if isinstance(output, Tensor) else output


def try_method(method: Method, samples: Mapping[str, Tensor]) -> Any:
    """Predict each domain's sample without adapting, and return the last output."""
    for domain, sample in samples.items():
        with explain_shape_error(domain, sample), torch.no_grad():
            output = with_class_scores(method, method.predict(sample.to(device_of(method))))
    return output


@contextmanager
def explain_shape_error(domain: str, images: Tensor) -> Iterator[None]:
    """For the first images of a shape: if the model fails on them, the shape is the likely cause."""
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


def check_not_nan(output: Any, where: str) -> None:
    parts = [output] if isinstance(output, Tensor) else [found[key] for found in output for key in ("boxes", "scores")]
    if any(part.numel() and part.max().isnan() for part in parts):
        raise ShiftplugError(f"the model's output is NaN {where}; check its weights")


def is_one_scene(images: Tensor) -> bool:
    small = F.adaptive_avg_pool2d(images, 8).flatten(1)  # without the noise, and small motions
    return len(small) > 2 and bool(small.diff(dim=0).square().mean(1).median().sqrt() <= _SAME_SCENE * small.std())


def refuse_ordered(name: str) -> NoReturn:
    raise ShiftplugError(
        f"{name} needs shuffled batches, and does harm on a video, on frames of one scene, or on one subfolder after "
        "another; choose another method, or insist with --allow-ordered (allow_ordered=True)"
    )


def timed(work: Callable[[], T], device: torch.device) -> tuple[T, float]:
    """The result and its seconds. `work` must wait for the device, as a copy to the CPU does."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # or work that is still queued would be counted
    started = time.perf_counter()
    return work(), time.perf_counter() - started
