"""Undoes `torch.compile`. Compiled code may skip the hooks, and miss the changes, that a method makes to a model."""

import copy
import inspect
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from shiftplug._models.deployed.sessions import SharedSession, sessions_of


def unwrapped(model: nn.Module) -> nn.Module:
    """What `torch.compile(model)` was given."""
    while "_orig_mod" in model._modules and isinstance(inner := model._modules["_orig_mod"], nn.Module):
        model = inner
    return model


def uncompiled_copy(model: nn.Module, copies: dict[int, Any]) -> nn.Module:
    """A deep copy that runs eagerly. `copies` are those that are already made, by `id`."""
    copies |= {id(each): SharedSession(each) for layer in model.modules() for each in sessions_of(layer)}
    own = copy.deepcopy(unwrapped(model), copies)
    for layer in list(own.modules()):
        if isinstance(layer, torch.jit.ScriptModule):
            for weight in layer.parameters(recurse=False):
                weight.detach_()  # its copy is no leaf, and so could be neither frozen nor trained
            continue
        for name, child in layer._modules.items():
            layer._modules[name] = child if child is None else unwrapped(child)
        vars(layer).pop("_compiled_call_impl", None)  # left by `layer.compile()`
        if "_orig_mod" not in layer._modules:
            _uncompile_forward(layer, copies)
    return own


def _uncompile_forward(layer: nn.Module, copies: dict[int, Any]) -> None:
    """After `layer.forward = torch.compile(layer.forward)`, a copy would still call the layer that it was made from."""
    forward = vars(layer).get("forward", vars(type(layer)).get("forward"))
    if not (isinstance(forward, FunctionType) and hasattr(forward, "_torchdynamo_orig_callable")):
        return
    plain = inspect.unwrap(forward, stop=lambda each: not _is_from_torch_compile(each))
    vars(layer)["forward"] = copy.deepcopy(plain, copies) if "forward" in vars(layer) else MethodType(plain, layer)


def _is_from_torch_compile(function: object) -> bool:
    """By its globals, since a wrapper takes the name and the module of what it wraps."""
    return isinstance(function, FunctionType) and function.__globals__["__name__"].startswith("torch._dynamo")
