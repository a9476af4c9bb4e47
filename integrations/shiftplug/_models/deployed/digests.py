"""Hashes of weights, also where a plain `state_dict` does not show them all."""

import hashlib
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from shiftplug._core.records import fingerprint
from shiftplug._models.deployed.kinds import is_exported, is_fixed_script


def weights_hash(model: nn.Module, saved: str | None = None) -> str:
    """`saved` is given back if it is the hash of the `state_dict` alone, which is what older records hold."""
    if saved is not None and saved == fingerprint(_tensors(list(model.state_dict().values()))):
        return saved
    return fingerprint(_tensors([*model.state_dict().values(), *_hidden(model)]))


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value.dequantize() if value.is_quantized else value
    elif isinstance(value, torch.ScriptObject):  # packed weights
        yield from _tensors(value.__getstate__())
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _hidden(network: nn.Module) -> Iterator[Any]:
    if is_fixed_script(network):
        yield _script_numbers(network)
    elif is_exported(network) and isinstance(network, torch.fx.GraphModule):
        for node in network.graph.nodes:
            if node.op == "get_attr":
                yield attrgetter(str(node.target))(network)
            elif node.op == "call_function":
                yield _as_tensor(f"{node.name}{node.args}".encode())
    else:
        for child in network.children():
            yield from _hidden(child)


def _script_numbers(network: nn.Module) -> Tensor:
    """Its tensors and the floats in its code. Names are left out, since they change each time that it is traced."""
    saved, digest = io.BytesIO(), hashlib.sha256()
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
        torch.jit.save(network, saved)
    with zipfile.ZipFile(saved) as archive:
        for name in archive.namelist():
            if re.fullmatch(r"[^/]+/(data|constants)/\d+", name):
                digest.update(archive.read(name))
            elif name.endswith(".py"):
                digest.update(b" ".join(re.findall(rb"\b\d+\.\d+(?:e-?\d+)?", archive.read(name))))
    return _as_tensor(digest.digest())


def _as_tensor(content: bytes) -> Tensor:
    return torch.tensor(list(content), dtype=torch.uint8, device="cpu")
