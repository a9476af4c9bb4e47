"""Options as a command line gives them: `KEY=VALUE`."""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

from shiftplug._core.errors import ShiftplugError
from shiftplug._core.plugins.options import list_options
from shiftplug._core.plugins.registry import Entry


def parse_options(entry: Entry, pairs: Sequence[str] | None) -> dict[str, Any]:
    """The options given for one run, checked."""
    ((options,),) = sweep_options([entry], pairs, most=1)
    return options


def sweep_options(entries: Sequence[Entry], pairs: Sequence[str] | None, most: int) -> list[list[dict[str, Any]]]:
    """For each entry, every combination of the values given for its options, checked.

    `key=value` goes to all that have the key, and `name.key=value` to one, which then takes no other. Values are
    repeated, or separated by commas; those of an option that takes any text are not split.
    """
    known = [list_options(entry.options) for entry in entries]
    shared: list[dict[str, list[str]]] = [{} for _ in entries]
    own: list[dict[str, list[str]]] = [{} for _ in entries]
    for pair in pairs or ():
        full_key, equals, text = pair.partition("=")
        if not equals:
            raise ShiftplugError(f"-o takes KEY=VALUE, not {pair!r}")
        name, _, key = full_key.strip().rpartition(".")
        receivers = [
            i for i, entry in enumerate(entries) if key in known[i] and name in ("", entry.name, entry.full_name)
        ]
        if not receivers:
            valid = (f"{e.name} takes {', '.join(keys) or 'none'}" for e, keys in zip(entries, known, strict=True))
            raise ShiftplugError(f"unknown option {full_key!r}; {'; '.join(valid)}")
        for index in receivers:
            values = [text] if known[index][key].takes_text else text.split(",")
            (own if name else shared)[index].setdefault(key, []).extend(value.strip() for value in values)
    return [_combinations(entry, a | b, most) for entry, a, b in zip(entries, shared, own, strict=True)]


def _combinations(entry: Entry, given: dict[str, list[str]], most: int) -> list[dict[str, Any]]:
    if (count := math.prod(map(len, given.values()))) > most:
        raise ShiftplugError(f"-o gives {entry.name} {count:,} combinations of values, and this command takes {most:,}")
    found: dict[str, dict[str, Any]] = {}  # 0.1 and 1e-1 are one
    for values in product(*given.values()):
        checked = entry.check(dict(zip(given, values, strict=True)))
        found[repr(checked)] = {key: checked[key] for key in given}
    return list(found.values())
