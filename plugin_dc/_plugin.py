"""The entry point."""

from collections.abc import Callable

import shiftplug
from plugin_dc._options import Options


@shiftplug.hookimpl
def register_providers(register: Callable[..., None]) -> None:
    register("dc", "plugin_dc._loop:dc", options=Options, summary="Gradient matching, as published")
