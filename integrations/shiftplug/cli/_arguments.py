"""The flags that commands share, and the parsing of their values."""

from collections.abc import Sequence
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
        metavar="NAME_OR_PATH", help="mnist, fashion-mnist, an .npz, a folder of class folders, or a folder of those."
    ),
]
Root = Annotated[Path | None, typer.Option(metavar="DIR", help="Where named data sets are kept [~/.cache/shiftplug].")]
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


def share_options(entries: Sequence[Entry], pairs: Sequence[str] | None) -> list[dict[str, Any]]:
    """Each entry's checked options. `key=value` goes to all that have the key, and `name.key=value` to one."""
    known = [list_options(entry.options) for entry in entries]
    given: list[dict[str, str]] = [{} for _ in entries]
    for pair in pairs or ():
        spelt, equals, value = pair.partition("=")
        if not equals:
            raise ShiftplugError(f"-o takes KEY=VALUE, not {pair!r}")
        name, _, key = spelt.strip().rpartition(".")
        takers = [i for i, entry in enumerate(entries) if key in known[i] and name in ("", entry.name, entry.full_name)]
        if not takers:
            valid = (f"{e.name} takes {', '.join(keys) or 'none'}" for e, keys in zip(entries, known, strict=True))
            raise ShiftplugError(f"unknown option {spelt!r}; {'; '.join(valid)}")
        for index in takers:
            given[index][key] = value.strip()
    return [entry.check(values) for entry, values in zip(entries, given, strict=True)]


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[str | Path | None] = ()) -> None:
    """Refuse, before the work, an output that cannot be written or that would replace another of the files."""
    taken = {Path(path).expanduser().resolve() for path in inputs if path is not None}
    for path in outputs:
        if path is not None and path != STDOUT:
            check_writable(path)
            if (target := path.expanduser().resolve()) in taken:
                raise ShiftplugError(f"{path} is already an input or an output of this command; choose another name")
            taken.add(target)
