"""Finds out whether a model draws random numbers in eval mode, as Monte Carlo dropout does."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_DRAWS = {"bernoulli", "exponential", "gumbel_softmax", "multinomial", "normal", "poisson", "uniform"}
_DRAWS |= {"rand", "randint", "randn", "randperm"}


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
    """Whether `model(images)` would use PyTorch's global generator. The generator is not touched."""
    if any(hasattr(layer, "_orig_mod") for layer in model.modules()):  # a plugin compiled it; this would do so again
        return False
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
