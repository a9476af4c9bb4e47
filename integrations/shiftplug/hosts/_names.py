"""Our methods' names inside a host that has names of its own."""

from collections import Counter
from collections.abc import Iterator

from shiftplug._core.plugins.registry import Entry, registry


def methods() -> Iterator[tuple[Entry, bool]]:
    """Each registered method, and whether it is the only one of its name."""
    entries = [entry for entry in registry().entries if entry.kind == "method"]
    owners = Counter(entry.name for entry in entries)
    return ((entry, owners[entry.name] == 1) for entry in entries)
