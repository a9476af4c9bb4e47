"""Reads a file of weights without running any code from it."""

import argparse
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from shiftplug._core.errors import ShiftplugError, one_line, short_list
from shiftplug._core.files import PathLike

_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")
_PREFIXES = ("module.", "_orig_mod.", "model.")  # left by DataParallel, torch.compile and Lightning


def read_checkpoint(path: PathLike) -> dict[str, Tensor]:
    """The weights in a safetensors or `torch.save` file, whatever its name."""
    content = read_file(path)
    while isinstance(content, Mapping):
        inner = [content[key] for key in _WRAPPERS if isinstance(content.get(key), Mapping)]
        if not inner:
            break
        content = inner[0]
    if not (isinstance(content, Mapping) and any(isinstance(value, Tensor) for value in content.values())):
        raise ShiftplugError(f"checkpoint {path} holds no state dict, at its top or under {', '.join(_WRAPPERS)}")
    return {str(key): value for key, value in content.items()}


def read_file(path: PathLike) -> Any:
    """All that the file holds."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise ShiftplugError(f"checkpoint {path} is not a file")
    with path.open("rb") as file:
        head = file.read(9)
        file.seek(0)
        try:
            if head[8:] == b"{":  # eight bytes of length, then safetensors' JSON header
                return safetensors.torch.load(file.read())
            # Training scripts often save their arguments. A Namespace is only data.
            with torch.serialization.safe_globals([argparse.Namespace]), warnings.catch_warnings(action="ignore"):
                return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:
            # PyTorch's own message advises loading the file unsafely.
            if isinstance(error, pickle.UnpicklingError) and head.startswith((b"PK", b"\x80")):
                reason = "holds pickled objects, which could run code; save only model.state_dict()"
            else:
                reason = "is cut short, or is not a PyTorch or safetensors file; fetch or save it again"
            raise ShiftplugError(f"checkpoint {path} {reason}") from error


def _without_prefixes(weights: dict[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    """Strip the prefixes that wrappers left on every key, unless they are the network's own."""
    own = network.state_dict().keys()
    while not own & weights.keys():
        prefix = next((p for p in _PREFIXES if all(key.startswith(p) for key in weights)), None)
        if prefix is None:
            break
        weights = {key.removeprefix(prefix): value for key, value in weights.items()}
    return weights


def load_weights(network: nn.Module, weights: dict[str, Tensor], path: PathLike) -> None:
    """Load every weight, or refuse."""
    try:
        result = network.load_state_dict(_without_prefixes(weights, network), strict=False)
    except RuntimeError as error:  # shapes
        raise ShiftplugError(f"checkpoint {path} does not fit the model: {one_line(error)}") from error
    faults = {"it lacks": result.missing_keys, "the model has no": result.unexpected_keys}
    if found := [f"{fault} {short_list(keys, 3)}" for fault, keys in faults.items() if keys]:
        raise ShiftplugError(f"checkpoint {path} does not fit the model: {'; '.join(found)}")
