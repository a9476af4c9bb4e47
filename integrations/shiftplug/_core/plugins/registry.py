"""Finds the installed plugins, and selects one by name, with the `KEY=VALUE` of its options. Imports no torch."""

import dataclasses
import functools
import math
import pkgutil
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from importlib.metadata import EntryPoint, entry_points
from itertools import product
from pathlib import PurePath
from typing import Any, Literal

import pluggy

from shiftplug._core.errors import ShiftplugError, one_line, refusing
from shiftplug._core.plugins import hooks as _hooks
from shiftplug._core.plugins.options import NoOptions, check_options, list_options, option_values

Kind = Literal["method", "provider"]

# The keywords of `adapt`, `provide` and the factories: an option of such a name could never be set.
_RESERVED: dict[Kind, set[str]] = {
    "method": {"model", "seed"},
    "provider": {"data", "ipc", "run", "seed", "device", "progress", "checkpoint", "keep_small_classes"},
}


@dataclass(frozen=True)
class Entry:
    """A registered method or provider. Its owner is the distribution that installed it."""

    kind: Kind
    name: str
    owner: str
    version: str
    factory: str | Callable[..., Any]
    options: type = NoOptions
    summary: str = ""
    quick_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"\w[\w+-]*", self.name):
            raise ShiftplugError(f"the name {self.name!r} may hold only letters, digits, '_', '-' and '+'")
        if not (isinstance(self.factory, str) or callable(self.factory)):
            raise ShiftplugError(f"the factory of {self.name!r} is neither a callable nor 'module:name'")
        if not (isinstance(self.options, type) and dataclasses.is_dataclass(self.options)):
            raise ShiftplugError(f"the options of {self.name!r} are not a dataclass")
        if reserved := _RESERVED[self.kind].intersection(list_options(self.options)):
            raise ShiftplugError(f"{self.name!r} has an option with the reserved name {min(reserved)!r}")
        if unknown := set(self.quick_options) - list_options(self.options).keys():
            raise ShiftplugError(f"the quick_options of {self.name!r} set {min(unknown)!r}, which is not an option")

    @property
    def full_name(self) -> str:
        return f"{self.owner}:{self.name}"

    def check(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The value of every option: the defaults, with `given` over them."""
        try:
            return option_values(check_options(self.options, given))
        except ShiftplugError as error:
            raise ShiftplugError(f"{self.name}: {error}") from None

    def nondefault(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `given` that differ from their defaults, for a table's row. An object is known by its type."""
        options = list_options(self.options)
        values = {name: _plain(option.check(given[name])) for name, option in options.items() if name in given}
        return {name: value for name, value in values.items() if value != _plain(options[name].default)}

    def load(self) -> Callable[..., Any]:
        if not isinstance(self.factory, str):
            return self.factory
        with refusing(f"{self.kind} {self.full_name} cannot be loaded"):
            return pkgutil.resolve_name(self.factory)


@dataclass(frozen=True)
class Failure:
    """A plugin that did not load. None of its registrations are kept."""

    plugin: str
    owner: str
    reason: str

    def __str__(self) -> str:
        return f"plugin {self.plugin!r} of {self.owner} failed to load ({self.reason})"


@dataclass(frozen=True)
class Registry:
    entries: tuple[Entry, ...]
    failures: tuple[Failure, ...]

    def select(self, kind: Kind, name: str) -> Entry:
        """Find `name`, or `distribution:name`."""
        owner, _, bare = name.rpartition(":")
        named = [e for e in self.entries if e.name == bare and _normalised(owner) in ("", e.owner)]
        found = [entry for entry in named if entry.kind == kind]
        if len(found) > 1:
            spellings = " or ".join(entry.full_name for entry in found)
            raise ShiftplugError(f"{kind} {name!r} has more than one owner; choose {spellings}")
        if not found:
            known = ", ".join(sorted({entry.name for entry in self.entries if entry.kind == kind}))
            problem = f"{name!r} is a {named[0].kind}, not a {kind}" if named else f"unknown {kind} {name!r}"
            raise ShiftplugError("; ".join([problem, f"{kind}s: {known or 'none'}", *map(str, self.failures)]))
        return found[0]

    def matching(self, name: str) -> list[Entry]:
        """The method and the provider called `name`; or else all of that distribution, if all of it loaded."""
        kinds = {entry.kind for entry in self.entries if entry.name == name.rpartition(":")[2]}
        if kinds:
            return [self.select(kind, name) for kind in sorted(kinds)]
        if failed := [failure for failure in self.failures if failure.owner == _normalised(name)]:
            raise ShiftplugError("; ".join(map(str, failed)))
        if not (owned := [entry for entry in self.entries if entry.owner == _normalised(name)]):
            problem = f"no method, provider or distribution is called {name!r}; see `shiftplug plugins`"
            raise ShiftplugError("; ".join([problem, *map(str, self.failures)]))
        return owned


@functools.cache
def registry() -> Registry:
    """Everything that is installed. Read once in a process."""
    entries: dict[tuple[Kind, str, str], Entry] = {}
    failures = []
    for point in entry_points(group=_hooks.GROUP):
        owner, version = (_normalised(point.dist.name), point.dist.version) if point.dist else ("unknown", "")
        try:
            merged = dict(entries)
            for entry in _registrations(point, owner, version):
                if merged.setdefault((entry.kind, entry.name, owner), entry) is not entry:
                    raise ShiftplugError(f"{owner} registers the {entry.kind} {entry.name!r} twice")
            entries = merged
        except (Exception, SystemExit) as error:
            failures.append(Failure(point.name, owner, one_line(error)))
    return Registry(tuple(entries[key] for key in sorted(entries)), tuple(failures))


def _registrations(point: EntryPoint, owner: str, version: str) -> list[Entry]:
    """Run one plugin's hooks.

    Each plugin gets a manager of its own. In a shared one, pluggy stops at the first broken plugin, keeps
    a plugin that failed validation, and silently skips a second entry point of the same name.
    """
    manager = pluggy.PluginManager(_hooks.GROUP)
    manager.add_hookspecs(_hooks)
    manager.register(point.load(), name=point.name)
    manager.check_pending()  # a misspelt hook

    found: list[Entry] = []

    def register(kind: Kind, name: str, factory: str | Callable[..., Any], **keywords: Any) -> None:
        given = {key: value for key, value in keywords.items() if value is not None}
        found.append(Entry(kind, name, owner, version, factory, **given))

    for kind in _RESERVED:
        hook = getattr(manager.hook, f"register_{kind}s")
        for implementation in hook.get_hookimpls():
            if implementation.kwargnames:  # pluggy would pass the default, never our value
                raise ShiftplugError(f"argument {implementation.kwargnames[0]!r} of {hook.name} has a default")
        hook(register=functools.partial(register, kind))
    if not found:
        raise ShiftplugError("it registers nothing; is @shiftplug.hookimpl on its hook?")
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple) and all(isinstance(each, str | int | float) for each in value):
        return list(value)
    if isinstance(value, PurePath | Enum):
        return str(value)
    return value if isinstance(value, str | int | float | None) else type(value).__name__


def _normalised(distribution: str) -> str:
    """As pip compares names."""
    return re.sub(r"[-_.]+", "-", distribution).lower()


def methods() -> Iterator[tuple[Entry, bool]]:
    """Each registered method, and whether it is the only one of its name."""
    entries = [entry for entry in registry().entries if entry.kind == "method"]
    owners = Counter(entry.name for entry in entries)
    return ((entry, owners[entry.name] == 1) for entry in entries)


def parse_options(entry: Entry, pairs: Sequence[str] | None) -> dict[str, Any]:
    """The options given for one run, checked."""
    ((options,),) = sweep_options([entry], pairs, most=1)
    return options


def sweep_options(entries: Sequence[Entry], pairs: Sequence[str] | None, most: int) -> list[list[dict[str, Any]]]:
    """For each entry, every combination of the values given for its options, checked.

    `key=value` goes to all that have the key, and `name.key=value` to one, which then takes no other. Values are
    repeated, or separated by commas; those of an option that takes any text are not split.
    """
    known = [list_options(entry.options) for entry in entries]
    shared: list[dict[str, list[str]]] = [{} for _ in entries]
    own: list[dict[str, list[str]]] = [{} for _ in entries]
    for pair in pairs or ():
        full_key, equals, text = pair.partition("=")
        if not equals:
            raise ShiftplugError(f"-o takes KEY=VALUE, not {pair!r}")
        name, _, key = full_key.strip().rpartition(".")
        receivers = [
            i for i, entry in enumerate(entries) if key in known[i] and name in ("", entry.name, entry.full_name)
        ]
        if not receivers:
            valid = (f"{e.name} takes {', '.join(keys) or 'none'}" for e, keys in zip(entries, known, strict=True))
            raise ShiftplugError(f"unknown option {full_key!r}; {'; '.join(valid)}")
        for index in receivers:
            values = [text] if known[index][key].takes_text else text.split(",")
            (own if name else shared)[index].setdefault(key, []).extend(value.strip() for value in values)
    return [_combinations(entry, a | b, most) for entry, a, b in zip(entries, shared, own, strict=True)]


def _combinations(entry: Entry, given: dict[str, list[str]], most: int) -> list[dict[str, Any]]:
    if (count := math.prod(map(len, given.values()))) > most:
        raise ShiftplugError(f"-o gives {entry.name} {count:,} combinations of values, and this command takes {most:,}")
    found: dict[str, dict[str, Any]] = {}  # 0.1 and 1e-1 are one
    for values in product(*given.values()):
        checked = entry.check(dict(zip(given, values, strict=True)))
        found[repr(checked)] = {key: checked[key] for key in given}
    return list(found.values())
