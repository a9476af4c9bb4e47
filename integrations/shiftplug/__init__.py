"""Test-time adaptation methods and data providers, loaded as plugins."""

import lazy_loader as _lazy_loader

# __init__.pyi says where each name is. It is imported on first use, so that listing plugins imports no torch.
__getattr__, __dir__, _ = _lazy_loader.attach_stub(__name__, __file__)

__all__ = [
    "BackboneOptions",
    "ClassImages",
    "CondensedSet",
    "Method",
    "Report",
    "Run",
    "Score",
    "SetComparison",
    "ShiftplugError",
    "Training",
    "adapt",
    "compare",
    "evaluate",
    "hookimpl",
    "load_data",
    "load_domains",
    "load_model",
    "pick",
    "predict",
    "provide",
    "score",
    "sharded",
]
