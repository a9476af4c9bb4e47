"""`shiftplug plugins`"""

from typing import Annotated

import typer

from shiftplug._core.plugins.listing import plugins_json
from shiftplug._core.plugins.options import list_options
from shiftplug._core.plugins.registry import registry
from shiftplug._reports.tables import table
from shiftplug.cli._output import console, show


def plugins(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the installed methods and providers, with their options."""
    found = registry()
    if as_json:
        print(plugins_json(found))
        return

    out = console()
    rows = [[entry.name, entry.kind, entry.owner, entry.summary] for entry in found.entries]
    show(out, table("Plugins", ["name", "kind", "owner", "summary"], rows, left=4))
    for entry in found.entries:
        if options := list_options(entry.options).values():
            rows = [[o.name, "required" if o.required else _as_typed(o.default), o.type, o.help] for o in options]
            show(out, table(f"Options of {entry.full_name}", ["option", "default", "takes", "meaning"], rows, left=4))
    for failure in found.failures:
        out.print(str(failure), style="red")


def _as_typed(value: object) -> str:
    return str(value).lower() if isinstance(value, bool | None) else str(value)
