"""The entry point."""

from collections.abc import Callable

import shiftplug
from plugin_vdp._options import Options
from plugin_vdp._plus._options import Options as PlusOptions


@shiftplug.hookimpl
def register_methods(register: Callable[..., None]) -> None:
    register("vdp", "plugin_vdp._vdp:VDP", options=Options, summary="Visual Domain Prompt, as published")
    summary = "Ours: a prompt that transforms the image, with a guard and a memory of domains"
    register("vdp-plus", "plugin_vdp._plus._method:VDPPlus", options=PlusOptions, summary=summary)
