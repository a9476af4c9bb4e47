"""The hooks that a plugin may implement."""

from collections.abc import Callable
from typing import Any, Protocol

import pluggy

GROUP = "shiftplug"  # the entry-point group, and pluggy's project name

hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)


class Register(Protocol):
    """What a hook calls, once for each name. `factory` is a callable, or its lazy "module:name"."""

    def __call__(
        self, name: str, factory: str | Callable[..., Any], *, options: type | None = None, summary: str = ""
    ) -> None: ...


@hookspec
def register_methods(register: Register) -> None:
    """Register methods. Each factory is called as `factory(model, seed=..., **options)`."""


@hookspec
def register_providers(register: Register) -> None:
    """Register providers. Each factory is called as `factory(data, ipc=..., run=..., **options)`."""
