"""A method's own copy of the model, and what is learned by trying it: its task, and whether it is random."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from shiftplug._core.errors import ShiftplugError
from shiftplug._models.classifier import Classifier
from shiftplug._models.copying import copy_model
from shiftplug._models.deployed.black_box import wrap_black_boxes
from shiftplug._models.deployed.network import ONNX_FORMAT
from shiftplug._models.outputs import OutputForm

_DRAWS = {"bernoulli", "exponential", "gumbel_softmax", "multinomial", "normal", "poisson", "uniform"}
_DRAWS |= {"rand", "randint", "randn", "randperm"}


def frozen_copy(model: nn.Module) -> Classifier:
    own = copy_model(model, "a method")
    own = own if isinstance(own, Classifier) else Classifier(own)
    own.checks_next_batch, own.output_form, own.refusal = False, None, None
    own.eval().requires_grad_(False)
    own.network = wrap_black_boxes(own.network)
    return own


def output_form(method: nn.Module) -> OutputForm:
    return getattr(getattr(method, "model", None), "output_form", None) or OutputForm()


def find_task(method: nn.Module, name: str, tasks: Sequence[str], shape: Sequence[int]) -> None:
    """Set the task and output form of `method.model`, and of copies such as a teacher. It must be among `tasks`."""

    def refusal(task: Any) -> str | None:
        if task is None or task.name in tasks:
            return None
        return f"{name} serves {' and '.join(tasks)}, and this model's task is {task.name}; choose another method"

    model = method.model
    if isinstance(model, Classifier) and model.output_form is None:
        found = model.find_task_and_form(model.blank_images(shape))
        # Raised when the model is called: a method may put its own head on the layers of a model that has none.
        deferred = refusal(found[0]) if found else None
        for held in method.children():
            if isinstance(held, Classifier) and held.source == model.source:
                held.task, held.output_form = found if found and not deferred else (held.task, None)
                held.refusal = deferred
    if message := refusal(getattr(model, "task", None)):
        raise ShiftplugError(message)


class _Drew(Exception):
    """Stops the pass before it can draw."""


class _StopAtDraw(TorchFunctionMode):
    """A mode belongs to one thread, so another thread's draws are not mistaken for the model's."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_").removesuffix("_like"), kwargs or {}
        dropout = "dropout" in name and kwargs.get("training") and kwargs.get("p")
        if dropout or (name in _DRAWS and kwargs.get("generator") is None):
            raise _Drew
        return func(*args, **kwargs)


class _StopAtKernel(TorchDispatchMode):
    """For a graph, which calls no Python functions."""

    drew = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__.strip("_").removesuffix("_like")
        if name in _DRAWS or name == "native_dropout":
            self.drew = True  # TorchScript changes the type of an exception
            raise _Drew
        return func(*args, **kwargs or {})


@torch.no_grad()
def draws_random_numbers(model: nn.Module, images: Tensor) -> bool:
    """Whether `model(images)` would use PyTorch's global generator, as Monte Carlo dropout does. It is not touched."""
    if any(hasattr(layer, "_orig_mod") for layer in model.modules()):  # a plugin compiled it; this would do so again
        return False
    if any(getattr(layer, "format", None) == ONNX_FORMAT for layer in model.modules()):
        return False  # it cannot, and watching kernels would import the compiler, which takes longer than torch
    if getattr(model, "opaque", False):
        with suppress(Exception), (mode := _StopAtKernel()):
            model(images)
        return mode.drew
    try:
        with _StopAtDraw():
            model(images)
    except Exception as error:  # any other fault is for the real call to report
        return isinstance(error, _Drew)
    return False
