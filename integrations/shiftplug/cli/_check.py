"""`shiftplug check`"""

from collections import Counter
from typing import Annotated

import typer

from shiftplug._core.plugins.option_pairs import sweep_options
from shiftplug._core.plugins.registry import registry
from shiftplug.cli import _arguments as arguments
from shiftplug.cli._output import console

_SHOWN = {"ok": ("ok", None), "note": ("NOTE", "yellow"), "failed": ("FAILED", "red")}


def check(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A method, a provider, or a whole distribution.")],
    *,
    option: arguments.Options = None,
    device: arguments.Device = None,
) -> None:
    """Run the contract's checks on a plugin, and say which lines fail."""
    entries = registry().matching(name)
    given = sweep_options(entries, option, most=1)

    from shiftplug import _check
    from shiftplug._core.runtime import choose_device

    on, out, outcomes = choose_device(device), console(), Counter[str]()
    for entry, (own,) in zip(entries, given, strict=True):
        options = _check.options_for(entry, own)
        out.print(
            f"{entry.kind} {entry.full_name}", *(f"{key}={value}" for key, value in options.items()), style="bold"
        )
        for verdict in _check.check(entry, options, on):
            outcomes[verdict.outcome] += 1
            word, style = _SHOWN[verdict.outcome]
            out.print(
                "\n          ".join(filter(None, [f"  {word:8}{verdict.line}", verdict.explanation])), style=style
            )
    if outcomes["failed"]:
        out.print(f"{outcomes['failed']} of {outcomes.total()} lines failed")
    elif outcomes["note"]:
        out.print(f"{outcomes['ok']} of {outcomes.total()} lines hold, and none failed; see each NOTE for the rest")
    else:
        out.print(f"All {outcomes.total()} lines hold")
    raise typer.Exit(1 if outcomes["failed"] else 0)
