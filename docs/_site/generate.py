"""MkDocs' hook. It fills in the parts of the manual that come from the code, where a page has a comment such as

<!-- commands -->    <!-- api: shiftplug.toolkit -->    <!-- options: tent -->
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import griffe
import typer

from shiftplug._core.plugins.options import list_options
from shiftplug._core.plugins.registry import registry
from shiftplug.cli._app import app

ROOT = Path(__file__).parents[2]


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [list(header), ["---" for _ in header], *([cell.replace("|", " or ") for cell in row] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _plain(text: str) -> str:
    """Help is plain text. Brackets hold a default there, and would begin a link here."""
    text = re.sub(r" ?\[([^\]]*)\]\.?$", r". Left out: \1.", " ".join(text.split()).rstrip(".")).removeprefix(". ")
    return text.replace("<", "&lt;").replace("[", r"\[").rstrip(".") + "."


def _commands(group: Any, before: str = "") -> Iterator[str]:
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _commands(command, f"{before}{name} ")
            continue
        rows = []
        for each in command.params:
            spellings = ", ".join(each.opts) if each.param_type_name == "option" else ""
            value = "" if getattr(each, "is_flag", False) else each.metavar or each.name.upper()
            has_default = each.default is not None and not getattr(each, "is_flag", False)
            note = " **Required.**" if each.required else f" Left out: `{each.default}`." if has_default else ""
            rows.append([f"`{f'{spellings} {value}'.strip()}`", _plain(each.help or "") + note])
        yield f"### {before}{name}\n\n{command.help}\n\n{_table(('Argument', 'Meaning'), rows)}"


def _api(module: str) -> str:
    """Read without importing, since a host need not be installed."""
    names = griffe.load(module, search_paths=[ROOT, ROOT / "integrations"], submodules="." in module).exports or []
    return "\n".join(f"::: {module}.{name}" for name in sorted(map(str, names), key=str.swapcase))  # functions first


def _options(name: str) -> str:
    options = list_options(registry().select("method", name).options).values()
    rows = ([f"`{each.name}`", each.type.replace(" | ", "|"), str(each.default), _plain(each.help)] for each in options)
    return _table(("Option", "Takes", "Default", "Meaning"), rows)


def on_page_markdown(markdown: str, **_: Any) -> str:
    parts = {"commands": lambda _: "\n".join(_commands(typer.main.get_command(app))), "api": _api, "options": _options}
    return re.sub(r"^<!-- (\w+):? ?(\S*) -->$", lambda found: parts[found[1]](found[2]), markdown, flags=re.MULTILINE)
