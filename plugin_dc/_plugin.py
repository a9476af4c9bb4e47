"""The entry point."""

from collections.abc import Callable

import shiftplug
from plugin_dc._options import DSAOptions, Options


@shiftplug.hookimpl
def register_providers(register: Callable[..., None]) -> None:
    register("dc", "plugin_dc._loop:dc", options=Options, summary="Gradient matching, as published")
    register("dsa", "plugin_dc._loop:dc", options=DSAOptions, summary="dc with differentiable Siamese augmentation")
