"""`shiftplug plugins`"""

import json
from dataclasses import asdict
from typing import Annotated, Any

import typer

from shiftplug._options import list_options
from shiftplug._registry import Entry, registry
from shiftplug.cli._output import console, show
from shiftplug.evaluation._tables import table

FORMAT = "shiftplug.plugins"
VERSION = 1


def plugins(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the installed methods and providers, with their options."""
    found = registry()
    if as_json:
        listing = {"plugins": list(map(_described, found.entries)), "failures": list(map(asdict, found.failures))}
        print(json.dumps({"format": FORMAT, "version": VERSION, **listing}, indent=2, default=str))
        return

    out = console()
    rows = [[entry.name, entry.kind, entry.owner, entry.summary] for entry in found.entries]
    show(out, table("Plugins", ["name", "kind", "owner", "summary"], rows, left=4))
    for entry in found.entries:
        if options := list_options(entry.options).values():
            rows = [[o.name, "required" if o.required else _spelt(o.default), o.type, o.help] for o in options]
            show(out, table(f"Options of {entry.full_name}", ["option", "default", "takes", "meaning"], rows, left=4))
    for failure in found.failures:
        out.print(str(failure), style="red")


def _spelt(value: object) -> str:
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def _described(entry: Entry) -> dict[str, Any]:
    options = [
        {"name": o.name, "type": o.type, "default": None if o.required else o.default}
        | {"required": o.required, "help": o.help}
        for o in list_options(entry.options).values()
    ]
    return {key: getattr(entry, key) for key in ("name", "kind", "owner", "version", "summary")} | {"options": options}
