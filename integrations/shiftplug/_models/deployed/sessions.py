"""ONNX Runtime sessions that a user's own module holds. They cannot be copied, so the module's copies share them."""

import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any, Self

from torch import nn

_MOST_ITEMS = 64  # a longer collection holds data


class SharedSession:
    """Takes the place of a session in a copy, which can then be copied again."""

    def __init__(self, session: Any) -> None:
        self.session = session

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "session"), name)

    def __deepcopy__(self, copies: dict[int, Any]) -> Self:
        return self


def sessions_of(layer: nn.Module) -> list[Any]:
    """Those among its own attributes, also inside a collection or a helper object."""
    runtime = sys.modules.get("onnxruntime")
    return list(_find(vars(layer), (runtime.InferenceSession, SharedSession), 3)) if runtime else []


def _find(holder: Any, kinds: tuple[type, ...], depth: int) -> Iterator[Any]:
    for item in holder.values() if isinstance(holder, dict) else holder:
        if isinstance(item, kinds):
            yield item
        elif depth and item is not None and not isinstance(item, nn.Module | ModuleType | type):
            inner = item if isinstance(item, dict | list | tuple) else getattr(item, "__dict__", ())
            if 0 < len(inner) <= _MOST_ITEMS:
                yield from _find(inner, kinds, depth - 1)
