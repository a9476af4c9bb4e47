"""The installed plugins as JSON, for `shiftplug plugins --json`."""

import json
from dataclasses import asdict
from typing import Any

from shiftplug._core.plugins.options import list_options
from shiftplug._core.plugins.registry import Entry, Registry

FORMAT = "shiftplug.plugins"
VERSION = 1


def plugins_json(found: Registry) -> str:
    listing = {"plugins": list(map(_described, found.entries)), "failures": list(map(asdict, found.failures))}
    return json.dumps({"format": FORMAT, "version": VERSION, **listing}, indent=2, default=str)


def _described(entry: Entry) -> dict[str, Any]:
    options = [
        {"name": o.name, "type": o.type, "default": None if o.required else o.default}
        | {"required": o.required, "help": o.help}
        for o in list_options(entry.options).values()
    ]
    return {key: getattr(entry, key) for key in ("name", "kind", "owner", "version", "summary")} | {"options": options}
