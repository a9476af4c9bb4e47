"""Visual Domain Prompt (Gan et al., AAAI 2023): a frozen classifier, and a prompt learned on its input.

`VDP` is the paper's method, and `VDPPlus` is ours.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from plugin_vdp._plus._method import VDPPlus
    from plugin_vdp._vdp import VDP

__all__ = ["VDP", "VDPPlus"]

_HOMES = {"VDP": "_vdp", "VDPPlus": "_plus._method"}


def __getattr__(name: str) -> object:
    """Import on first use: loading the entry point runs this file, and must not import torch."""
    if name not in _HOMES:
        raise AttributeError(f"module 'plugin_vdp' has no attribute {name!r}")
    return getattr(_import_module(f"plugin_vdp.{_HOMES[name]}"), name)
