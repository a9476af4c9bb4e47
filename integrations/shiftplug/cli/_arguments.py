"""The flags that commands share, and the parsing of their values."""

import math
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer

from shiftplug._errors import ShiftplugError
from shiftplug._files import check_writable
from shiftplug._options import list_options
from shiftplug._registry import Entry

STDOUT = Path("-")

Data = Annotated[
    str,
    typer.Option(
        metavar="NAME_OR_PATH", help="mnist, fashion-mnist, svhn, cifar10, cifar100, an .npz, or a folder of classes."
    ),
]
Root = Annotated[Path | None, typer.Option(metavar="DIR", help="Where downloads are kept [~/.cache/shiftplug].")]
Size = Annotated[str | None, typer.Option(metavar="N|H,W", help="Resize and crop images to this size.")]
Seed = Annotated[int, typer.Option(min=0, metavar="N", help="The same seed gives the same result.")]
Device = Annotated[str | None, typer.Option(metavar="NAME", help="cpu, cuda, cuda:1, ... [cuda if there is one].")]
Json = Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Also write JSON; - is standard output.")]
Options = Annotated[
    list[str] | None,
    typer.Option("--option", "-o", metavar="KEY=VALUE", help="Set a plugin's option; see `shiftplug plugins`."),
]


def names(flag: str, text: str) -> list[str]:
    """Comma-separated names, each once."""
    found = list(dict.fromkeys(name.strip() for name in text.split(",") if name.strip()))
    if not found:
        raise ShiftplugError(f"{flag} takes one name or more, separated by commas")
    return found


def numbers(flag: str, text: str | None, kind: type[int] | type[float]) -> Any:
    """Comma-separated numbers, or None."""
    try:
        return None if text is None else [kind(part) for part in text.split(",")]
    except ValueError:
        what = "whole numbers" if kind is int else "numbers"
        raise ShiftplugError(f"{flag} takes {what} separated by commas, not {text!r}") from None


def sweep_options(entries: Sequence[Entry], pairs: Sequence[str] | None, most: int) -> list[list[dict[str, Any]]]:
    """For each entry, every combination of the values given for its options, checked.

    `key=value` goes to all that have the key, and `name.key=value` to one, which then takes no other. Values are
    repeated, or separated by commas; those of an option that takes any text are not split.
    """
    known = [list_options(entry.options) for entry in entries]
    shared: list[dict[str, list[str]]] = [{} for _ in entries]
    own: list[dict[str, list[str]]] = [{} for _ in entries]
    for pair in pairs or ():
        spelt, equals, text = pair.partition("=")
        if not equals:
            raise ShiftplugError(f"-o takes KEY=VALUE, not {pair!r}")
        name, _, key = spelt.strip().rpartition(".")
        takers = [i for i, entry in enumerate(entries) if key in known[i] and name in ("", entry.name, entry.full_name)]
        if not takers:
            valid = (f"{e.name} takes {', '.join(keys) or 'none'}" for e, keys in zip(entries, known, strict=True))
            raise ShiftplugError(f"unknown option {spelt!r}; {'; '.join(valid)}")
        for index in takers:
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


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[str | Path | None] = ()) -> None:
    """Refuse, before the work, an output that cannot be written or that would replace another of the files."""
    taken = {Path(path).expanduser().resolve() for path in inputs if path is not None}
    for path in outputs:
        if path is not None and path != STDOUT:
            check_writable(path)
            if (target := path.expanduser().resolve()) in taken:
                raise ShiftplugError(f"{path} is already an input or an output of this command; choose another name")
            taken.add(target)
