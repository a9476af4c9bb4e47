"""`--config FILE`: values for the flags that the command line leaves out."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_origin

import yaml
from cyclopts import App, Argument, ArgumentCollection, Token, config

from shiftplug._core.errors import ShiftplugError, one_line
from shiftplug.cli._flags import as_typed


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    """Leaves numbers and dates as they were typed. YAML would read the seed 010 as 8, and the folder 01 as 1."""


for _kind in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_scalar)


def read_config(app: App, commands: Sequence[str], arguments: ArgumentCollection) -> None:
    """Cyclopts calls this between reading the command line and converting its values."""
    flags = {name.removeprefix("--"): each for each in arguments for name in each.names if name.startswith("--")}
    if (given := flags.pop("config", None)) is None or not given.tokens:
        return
    path, values = Path(given.tokens[-1].value), dict[str, Any]()
    for key, value in _read(path).items():
        if (name := str(key).replace("_", "-")) not in flags:
            raise ShiftplugError(f"unknown key {key!r} in {path}; {' '.join(commands)} takes {', '.join(flags)}")
        if name in values:
            raise ShiftplugError(f"{path} gives {name} twice")
        if name == "option" and value is not None:
            _add_options(flags[name], value)
        elif isinstance(value, dict):
            raise ShiftplugError(f"{key} in {path} takes a value or a list, not a table")
        elif flags[name].hint in (Path, Path | None) and isinstance(value, bool | list):
            raise ShiftplugError(f"{key} in {path} takes one path, not {value!r}")
        elif value is not None:
            values[name] = value if get_origin(flags[name].hint) is list else as_typed(value)
    config.Dict(values, source=str(path))(app, (), arguments)


def _read(path: Path) -> Mapping[Any, Any]:
    """Cyclopts' own readers refuse the byte order mark that Windows editors write."""
    if (ending := path.suffix.lower()) not in (".toml", ".yaml", ".yml"):
        raise ShiftplugError(f"the name of --config must end in .toml, .yaml or .yml, not {str(path)!r}")
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
        content = tomllib.loads(text) if ending == ".toml" else yaml.load(text, _Loader)
    except UnicodeError:
        raise ShiftplugError(f"cannot read {path} as a config file: save it as UTF-8") from None
    except (OSError, RuntimeError, ValueError, yaml.YAMLError) as error:
        raise ShiftplugError(f"cannot read {path} as a config file: {one_line(error)}") from None
    if not isinstance(content, dict):
        raise ShiftplugError(f"cannot read {path} as a config file: it must give a value for each key")
    return content


def _add_options(option: Argument, value: Any) -> None:
    """A key of `-o` replaces the file's values for that key, and leaves its other options."""
    given = {token.value.partition("=")[0].strip() for token in option.tokens}
    for pair in _pairs(value):
        key = pair.partition("=")[0].strip()
        if not given & {key, key.rpartition(".")[2]}:
            option.append(Token(keyword="--option", value=pair, source="cli"))


def _pairs(options: Any, prefix: str = "") -> Iterator[str]:
    """`KEY=VALUE` for each option of a table, which may hold a table for each method; or of a list of either."""
    if isinstance(options, list):
        for each in options:
            yield from _pairs(each)
    elif isinstance(options, dict):
        for key, value in options.items():
            if isinstance(value, dict):
                yield from _pairs(value, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}={as_typed(value)}"
    else:
        yield str(options)
