"""Visual Domain Prompt (Gan et al., AAAI 2023): a frozen classifier, and a prompt learned on its input."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from plugin_vdp._vdp import VDP

__all__ = ["VDP"]


def __getattr__(name: str) -> object:
    """Import on first use: loading the entry point runs this file, and must not import torch."""
    if name != "VDP":
        raise AttributeError(f"module 'plugin_vdp' has no attribute {name!r}")
    from plugin_vdp._vdp import VDP

    return VDP
