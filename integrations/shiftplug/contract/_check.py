"""Runs a contract on a registered plugin."""

import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shiftplug._errors import ShiftplugError, reason
from shiftplug._method import adapt
from shiftplug._provider import provide
from shiftplug._registry import Entry
from shiftplug._runtime import seeded
from shiftplug.contract import _methods, _providers
from shiftplug.contract._lines import Broken

# The checks run a provider a dozen times. Where it has an option of such a name, this keeps each run short.
_BRIEFLY = {"iterations": 2, "outer": 2, "inner": 1, "real_batch": 4, "epochs": 1}


@dataclass(frozen=True)
class Verdict:
    line: str
    fault: str | None  # None if the line holds


def options_for(entry: Entry, given: Mapping[str, Any]) -> dict[str, Any]:
    options = dict(given)
    for key, value in _BRIEFLY.items() if entry.kind == "provider" else ():
        with suppress(ShiftplugError):
            entry.check({key: value} | options)
            options.setdefault(key, value)
    return options


def check(entry: Entry, options: Mapping[str, Any], device: torch.device) -> Iterator[Verdict]:
    """A verdict on each line of the entry's contract."""
    factory = entry.load()
    lines: tuple[Callable[[Any], None], ...] = _methods.LINES if entry.kind == "method" else _providers.LINES
    subject: object = (
        _methods.MethodUnderTest(partial(adapt, entry.full_name, **options), device)
        if entry.kind == "method"
        else _providers.ProviderUnderTest(partial(provide, entry.full_name, **options), device)
    )
    for line in lines:
        fault = None
        try:
            with seeded(0, device=device), warnings.catch_warnings(action="ignore"):
                line(subject)
        except Broken as error:
            fault = str(error)
        except Exception as error:
            fault = reason(error) + _where(error, factory)
        yield Verdict(str(line.__doc__), fault)


def _where(error: Exception, factory: Any) -> str:
    """The last line of the plugin's own code that the exception came through."""
    package = sys.modules.get(getattr(factory, "__module__", "").partition(".")[0])
    homes = list(getattr(package, "__path__", None) or [getattr(package, "__file__", None)])
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if any(home and Path(frame.filename).is_relative_to(home) for home in homes)]
    return f" (at {own[-1].filename}:{own[-1].lineno})" if own else ""
