"""The entry point."""

from collections.abc import Callable

import shiftplug
from plugin_dc._fast._options import FastOptions
from plugin_dc._options import DSAOptions, Options


@shiftplug.hookimpl
def register_providers(register: Callable[..., None]) -> None:
    register("dc", "plugin_dc._dc:dc", options=Options, summary="Gradient matching, as published")
    register("dsa", "plugin_dc._dc:dc", options=DSAOptions, summary="dc with differentiable Siamese augmentation")
    register(
        "dc-fast",
        "plugin_dc._fast._provider:dc_fast",
        options=FastOptions,
        summary="Our own gradient matching, on the last layer of narrow networks",
    )
