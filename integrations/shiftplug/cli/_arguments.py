"""The flags that commands share, and the parsing of their values."""

from pathlib import Path
from typing import Annotated, Any

import typer

from shiftplug._core.errors import ShiftplugError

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
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace outputs that exist, but never an input.")]
SetMean = Annotated[
    str | None, typer.Option(metavar="R,G,B", help="What normalised another tool's .pt, if its name does not tell.")
]
SetStd = Annotated[str | None, typer.Option(metavar="R,G,B", help="The deviation that goes with --mean.")]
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
