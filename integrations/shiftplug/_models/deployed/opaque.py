"""Tells the models that offer only forward passes, and says why a method cannot work on one."""

import warnings
from collections.abc import Iterator

import torch
from torch import nn

from shiftplug._core.errors import ShiftplugError
from shiftplug._models.deployed import kinds
from shiftplug._models.deployed.network import DeployedNetwork
from shiftplug._models.deployed.sealed import SealedLayer, SealedNetwork
from shiftplug._models.deployed.sessions import sessions_of

FORWARD_ONLY = "source, or a method that needs only forward passes"

_SESSION = "run by ONNX Runtime"


def _opaque_parts(network: nn.Module, *, whole: bool = True) -> Iterator[tuple[nn.Module, str]]:
    """Each with words to follow "this model is"."""
    if isinstance(network, DeployedNetwork | SealedLayer):
        yield network, network.format
    elif isinstance(network, torch.jit.ScriptModule):
        if whole or kinds.is_script_with_weights(network):
            yield network, "TorchScript"
    elif kinds.is_exported(network):
        yield network, "an exported program"
    elif kinds.is_quantised_layer(network):
        yield network, "quantised"
    elif sessions_of(network):
        yield network, _SESSION
    else:
        for child in network.children():
            yield from _opaque_parts(child, whole=False)


def opaque_format(network: nn.Module) -> str | None:
    """Its name, if gradients do not reach the image or hooks miss some layers."""
    return next((name for _, name in _opaque_parts(network)), None)


def require_layers(network: nn.Module, method: str, instead: str) -> None:
    if name := opaque_format(network):
        raise ShiftplugError(
            f"{method} needs to reach layers of the model, and cannot: this model is {name}; "
            f"choose {instead}, or load the float PyTorch model"
        )


def require_gradients(network: nn.Module, method: str, instead: str) -> None:
    for part, name in _opaque_parts(network):
        if name in ("quantised", _SESSION) or not getattr(part, "passes_gradients", True):
            raise ShiftplugError(
                f"{method} needs gradients, and there are none: this model is {name}; "
                f"choose {instead}, or load the float PyTorch model"
            )


def warn_of_hidden_batch_norm(network: nn.Module) -> None:
    for part, name in _opaque_parts(network):
        inner = (
            part.module if isinstance(part, SealedNetwork) else part.layer if isinstance(part, SealedLayer) else part
        )
        if any("batch_norm" in each for each in kinds.operations(inner)):
            warnings.warn(f"the model is {name}, so BatchNorm layers in it keep their stored statistics", stacklevel=1)
            return
