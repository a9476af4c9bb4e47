"""The hooks that a plugin may implement."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import pluggy

GROUP = "shiftplug"  # the entry-point group, and pluggy's project name

hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)
"""Marks a plugin's `register_methods(register)` or `register_providers(register)`.

Example:
    >>> @shiftplug.hookimpl
    ... def register_methods(register):
    ...     register("mine", "my_package.method:Mine", summary="One line")
    >>> register_methods(lambda name, factory, summary: print(name))
    mine
"""


class Register(Protocol):
    """What a hook calls, once for each name.

    `factory` is a callable, or its lazy "module:name". `options` is a dataclass. `quick_options` are values that keep
    a run short, for `shiftplug check`.
    """

    def __call__(
        self,
        name: str,
        factory: str | Callable[..., Any],
        *,
        options: type | None = None,
        summary: str = "",
        quick_options: Mapping[str, Any] | None = None,
    ) -> None: ...


@hookspec
def register_methods(register: Register) -> None:
    """Register methods. Each factory is called as `factory(model, seed=..., **options)`."""


@hookspec
def register_providers(register: Register) -> None:
    """Register providers. Each factory is called as `factory(data, ipc=..., run=..., **options)`."""
