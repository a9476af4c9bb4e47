"""`shiftplug check`"""

from typing import Annotated

import typer

from shiftplug._pairs import sweep_options
from shiftplug._registry import registry
from shiftplug.cli import _arguments as arguments
from shiftplug.cli._output import console


def check(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A method, a provider, or a whole distribution.")],
    *,
    option: arguments.Options = None,
    device: arguments.Device = None,
) -> None:
    """Run the contract's checks on a plugin, and say which lines fail."""
    entries = registry().matching(name)
    given = sweep_options(entries, option, most=1)

    from shiftplug._runtime import choose_device
    from shiftplug.contract import _check

    on, out, lines, failed = choose_device(device), console(), 0, 0
    for entry, (own,) in zip(entries, given, strict=True):
        options = _check.options_for(entry, own)
        out.print(
            f"{entry.kind} {entry.full_name}", *(f"{key}={value}" for key, value in options.items()), style="bold"
        )
        for verdict in _check.check(entry, options, on):
            lines, failed = lines + 1, failed + (verdict.fault is not None)
            if verdict.fault is None:
                out.print(f"  ok      {verdict.line}")
            else:
                out.print(f"  FAILED  {verdict.line}\n          {verdict.fault}", style="red")
    out.print(f"{failed} of {lines} lines failed" if failed else f"All {lines} lines hold")
    raise typer.Exit(1 if failed else 0)
