"""The entry point."""

from collections.abc import Callable

import shiftplug
from plugin_vdp._options import Options


@shiftplug.hookimpl
def register_methods(register: Callable[..., None]) -> None:
    register("vdp", "plugin_vdp._vdp:VDP", options=Options, summary="Visual Domain Prompt, as published")
