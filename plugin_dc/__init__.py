"""Dataset condensation with gradient matching (Zhao, Mopuri and Bilen, ICLR 2021)."""

from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from plugin_dc._dc import condense

__all__ = ["condense"]


def __getattr__(name: str) -> object:
    """Import on first use: loading the entry point runs this file, and must not import torch."""
    if name != "condense":
        raise AttributeError(f"module 'plugin_dc' has no attribute {name!r}")
    from plugin_dc._dc import condense

    return condense
