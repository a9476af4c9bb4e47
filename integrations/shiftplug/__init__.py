"""Test-time adaptation methods and data providers, loaded as plugins.

Names that need PyTorch are imported on first use, so that listing plugins stays quick.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from shiftplug._errors import ShiftplugError
from shiftplug._hooks import hookimpl

if _TYPE_CHECKING:
    from shiftplug._method import Method, adapt
    from shiftplug._processes import sharded
    from shiftplug._provider import Run, provide
    from shiftplug.data._by_class import ClassImages
    from shiftplug.data._condensed import CondensedSet
    from shiftplug.data._domains import load_domains
    from shiftplug.data._load import load_data
    from shiftplug.evaluation._online import evaluate
    from shiftplug.evaluation._results import Report, Score
    from shiftplug.evaluation._score import score
    from shiftplug.models._load import load_model

__all__ = [
    "ClassImages",
    "CondensedSet",
    "Method",
    "Report",
    "Run",
    "Score",
    "ShiftplugError",
    "adapt",
    "evaluate",
    "hookimpl",
    "load_data",
    "load_domains",
    "load_model",
    "provide",
    "score",
    "sharded",
]

_HOMES = {
    "ClassImages": "data._by_class",
    "CondensedSet": "data._condensed",
    "Method": "_method",
    "Report": "evaluation._results",
    "Run": "_provider",
    "Score": "evaluation._results",
    "adapt": "_method",
    "evaluate": "evaluation._online",
    "load_data": "data._load",
    "load_domains": "data._domains",
    "load_model": "models._load",
    "provide": "_provider",
    "score": "evaluation._score",
    "sharded": "_processes",
}


def __getattr__(name: str) -> object:
    if name == "toolkit":
        return _import_module("shiftplug.toolkit")
    if name not in _HOMES:
        raise AttributeError(f"module 'shiftplug' has no attribute {name!r}")
    return getattr(_import_module(f"shiftplug.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
