"""Writes the parts of the manual that come from the code into its pages: `python docs/_site/generate.py`.

Each part goes under a line such as those below, and ends at `<!-- end -->`.

    <!-- commands -->    <!-- api: shiftplug.toolkit -->    <!-- options: tent -->
"""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import griffe
from cyclopts import App, Argument

from shiftplug._core.plugins.options import list_options
from shiftplug._core.plugins.registry import registry
from shiftplug.cli._app import app
from shiftplug.cli._flags import as_typed

ROOT = Path(__file__).parents[2]
_PART = re.compile(r"^(<!-- (commands|api|options):? ?(\S*) -->)\n(?:(?:(?!<!--).*\n)*<!-- end -->\n)?", re.MULTILINE)


def _commands(parent: App) -> Iterator[tuple[str, list[Argument]]]:
    for name in parent:
        if name.startswith("-"):
            continue
        if parent[name].default_command is None:
            yield from ((f"{name} {inner}", arguments) for inner, arguments in _commands(parent[name]))
        else:
            arguments = parent[name].assemble_argument_collection(default_parameter=app.default_parameter)
            yield name, [each for each in arguments if not each.children]


def _line(argument: Argument) -> str:
    """The flag and its help, with its default in brackets."""
    spelled = ", ".join(argument.names) + ("" if argument.is_flag() else f" {argument.parameter.metavar or ''}")
    text, field = str(argument.parameter.help).removesuffix("."), argument.field_info
    if field.required:
        text += " (required)" * argument.name.startswith("-")
    elif field.default is not None and not argument.is_flag() and not argument.is_var_positional():
        text += f" [{as_typed(field.default)}]"
    return f"- `{spelled.strip()}`: {text}\n"


def _group(argument: Argument) -> str | None:
    return argument.parameter.group[0].name if argument.keys else None


def commands(_: str) -> str:
    """A group of flags, or a flag that commands share, is described once."""
    every = dict(_commands(app))
    groups: dict[str, dict[str, None]] = {}
    for each in (each for arguments in every.values() for each in arguments if each.keys):
        groups.setdefault(_group(each), {})[_line(each)] = None
    uses = Counter(_line(each) for arguments in every.values() for each in arguments if not each.keys)
    grouped = {line for lines in groups.values() for line in lines}
    groups["Other shared flags"] = {line: None for line, count in uses.items() if count > 1 and line not in grouped}
    shared = grouped | set(groups["Other shared flags"])

    sections = []
    for name, arguments in every.items():
        own = "".join(_line(each) for each in arguments if _line(each) not in shared)
        others = [_group(each) or f"`{each.name}`" for each in arguments if _line(each) in shared]
        groups_first = sorted(dict.fromkeys(others), key=lambda other: other.startswith("`"))
        also = f"\nAlso: {', '.join(groups_first)}.\n" if others else ""
        sections.append(f"### {name}\n\n{own}{also}")
    sections += [f"### {title}\n\n{''.join(lines)}" for title, lines in groups.items()]
    return "\n".join(sections)


@cache
def _package(name: str) -> griffe.Module:
    """Read without importing, since a host need not be installed."""
    return griffe.load(name, search_paths=[ROOT, ROOT / "integrations"])


def api(name: str) -> str:
    """Each public name, with the first clause of its docstring."""
    package, _, inner = name.partition(".")
    module, lines = _package(package)[inner] if inner else _package(package), []
    in_stub = [key for key, each in module.members.items() if each.is_alias and not key.startswith("_")]
    names = list(map(str, module.exports or in_stub))
    for member in sorted(names, key=str.swapcase):  # functions first
        summary = re.split(r"[.:;](?:\s|$)| \(", module[member].docstring.value)[0]
        lines.append(f"- `{member if len(names) > 2 else f'{name}.{member}'}`: {' '.join(summary.split())}\n")
    return "".join(lines)


def _options_of(name: str) -> dict[str, str]:
    """Each option's line, in the form of a flag's: what it takes, its help, and its default in brackets."""
    entry = next(each for each in registry().entries if each.name == name)
    lines = {}
    for key, option in list_options(entry.options).items():
        kind = option.type.removesuffix(" | none").replace(" | ", "|")
        default = "" if option.default is None else f" [{as_typed(option.default)}]"
        lines[key] = f"- `{key}={kind}`: {option.help}{default}\n"
    return lines


def options(name: str) -> str:
    """A method's options. Those that it shares with `tent` are described on that page only."""
    own, tents = _options_of(name), _options_of("tent")
    shared = [key for key in tents if name != "tent" and own.get(key) == tents[key]]
    lines = "".join(line for key, line in own.items() if key not in shared)
    if shared:
        lines += f"- {', '.join(f'`{key}`' for key in shared)}: See [`tent`](tent.md#options)\n"
    return lines


def filled(page: str) -> str:
    parts = {"commands": commands, "api": api, "options": options}
    return _PART.sub(lambda found: f"{found[1]}\n\n{parts[found[2]](found[3])}\n<!-- end -->\n", page)


if __name__ == "__main__":
    for path in (ROOT / "docs").rglob("*.md"):
        if (text := filled(before := path.read_text("utf-8"))) != before:
            path.write_text(text, "utf-8")
            print(f"Wrote {path.relative_to(ROOT)}")
