"""The flags that commands share, and the parsing of their values."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, Any

import typer

from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import check_writable
from shiftplug._core.locks import claimed
from shiftplug._reports.own_files import check_apart_from_images, check_replaceable

STDOUT = Path("-")

_claims: ContextVar[tuple[ExitStack, set[Path]]] = ContextVar("claims")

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


@contextmanager
def holding_outputs() -> Iterator[None]:
    """Within this block, which is one command, no other run may write an output that has been checked."""
    with ExitStack() as stack:
        stack.callback(_claims.reset, _claims.set((stack, set())))
        yield


def claim(path: Path) -> None:
    if (claims := _claims.get(None)) is None:  # the command's function was called directly
        return
    stack, held = claims
    if (target := _resolved(path)) not in held:
        stack.enter_context(claimed(path))
        held.add(target)


def check_outputs(
    outputs: Sequence[Path | None], inputs: Sequence[str | Path | None] = (), side_files: Sequence[Path] = ()
) -> None:
    """Refuse, before the work, an output that cannot be written, or that would replace something of the user's.

    `side_files` are those that the user did not name. Whoever writes one sees to it that it replaces nothing.
    """
    named = [path for path in outputs if path is not None and path != STDOUT]
    read = {_resolved(path) for path in inputs if path}
    folders = list(filter(os.path.isdir, read))  # an input may be text that is too long for `Path.is_dir`
    taken = read | set(map(_resolved, side_files))
    for path in named:
        check_writable(path)
        if (target := _resolved(path)) in taken:
            raise ShiftplugError(f"{path} is already an input or an output of this command; choose another name")
        taken.add(target)
        check_replaceable(path, folders)
    for path in side_files:
        if not _resolved(path).exists():
            check_writable(path)
    for path in (*named, *side_files):
        if path.suffix.lower() == ".png":
            check_apart_from_images(path, folders)
    for path in named:
        claim(path)


def _resolved(path: str | Path) -> Path:
    return Path(path).expanduser().resolve()
