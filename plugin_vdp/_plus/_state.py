"""Holds a tree of dataclasses in a module, so that it is moved, saved and loaded with the rest."""

import dataclasses
import typing
from collections.abc import Callable, Iterator
from itertools import count, takewhile
from typing import Any, Generic, Self, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")


class State(nn.Module, Generic[T]):
    """`value` has tensors, numbers, and dataclasses and tuples of those. Its tensors may change in shape.

    They follow the module's device but not its precision: a prompt's arithmetic needs float32.
    """

    _anchor: Tensor

    def __init__(self, value: T) -> None:
        super().__init__()
        self.value = value
        self.register_buffer("_anchor", torch.empty(0), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._take(dict(_flatten(self.value, "")), "")
        return self

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        destination.update(_flatten(self.value, prefix))

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        self._take(state_dict, prefix)

    def _take(self, tensors: dict[str, Tensor], prefix: str) -> None:
        with torch.inference_mode(False):
            self.value = _build(type(self.value), tensors, prefix, self._anchor.device)


def _flatten(value: Any, prefix: str) -> Iterator[tuple[str, Tensor]]:
    if dataclasses.is_dataclass(value) or isinstance(value, tuple):
        for name, part in enumerate(value) if isinstance(value, tuple) else vars(value).items():
            yield from _flatten(part, f"{prefix}{name}.")
    elif isinstance(value, Tensor):
        yield prefix[:-1], value.clone(memory_format=torch.contiguous_format)  # safetensors refuses shared ones
    else:
        yield prefix[:-1], torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)


def _build(kind: Any, tensors: dict[str, Tensor], prefix: str, device: torch.device) -> Any:
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        fields = typing.get_type_hints(kind).items()
        return kind(**{name: _build(part, tensors, f"{prefix}{name}.", device) for name, part in fields})
    if typing.get_origin(kind) is tuple:
        places = takewhile(lambda at: any(key.startswith(at) for key in tensors), (f"{prefix}{i}." for i in count()))
        return tuple(_build(typing.get_args(kind)[0], tensors, place, device) for place in places)
    tensor = tensors[prefix[:-1]]
    return tensor.to(device, copy=True) if kind is Tensor else kind(tensor)
