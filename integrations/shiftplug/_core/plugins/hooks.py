"""The hooks that a plugin may implement."""

from collections.abc import Callable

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


# register(name, factory, *, options=None, summary="", quick_options=None), which a hook calls once for each name.
# `factory` is a callable, or its lazy "module:name". `options` is a dataclass. `quick_options` are values that keep a
# run short, for `shiftplug check`.
Register = Callable[..., None]


@hookspec
def register_methods(register: Register) -> None:
    """Register methods. Each factory is called as `factory(model, seed=..., **options)`."""


@hookspec
def register_providers(register: Register) -> None:
    """Register providers. Each factory is called as `factory(data, ipc=..., run=..., **options)`."""
