"""A mapping from numbers to classes, as it is typed or saved: for a mask's values, or for a model's outputs."""

import json
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from shiftplug._core.errors import ShiftplugError, short_list
from shiftplug._core.files import PathLike
from shiftplug._data.labels import MAX_LABEL, class_name, is_label
from shiftplug._data.spellings import best_places, normalised_text
from shiftplug._data.tables.cells import plain_label
from shiftplug._data.tables.rows import DELIMITERS, read_table, reading

MappingLike = PathLike | Mapping[Any, Any] | Sequence[Any]

IGNORED = -1  # the class of a pixel that is not scored
COLOURS = 1 << 24  # a colour that is not grey has the value COLOURS + 0xRRGGBB
_NO_CLASS = ("-1", "ignore", "ignored", "none", "null", "-")
VOID = "ignored"  # the line that Datumaro adds to a labelmap
_ARROW = re.compile(r"->|=>|[=:]")
_COLOUR = re.compile(r"#([0-9a-f]{6})\b", re.I)
_FROM_COLUMNS = ({"from", "source", "value", "maskvalue", "pixelvalue", "output", "colour", "color"}, {"id", "labelid"})
_TO_COLUMNS = ({"to", "target", "trainid"}, {"class", "classid", "classindex"})
_HEADERS = set[str]().union(*_FROM_COLUMNS, *_TO_COLUMNS)
_SEPARATORS = (*DELIMITERS, " ", partial(_ARROW.split, maxsplit=1))
_RGB = re.compile(r"(\d{1,3}), ?(\d{1,3}), ?(\d{1,3})")
_RANGE = re.compile(r"(\d{1,18}) ?- ?(\d{1,18})")


def read_mapping(
    mapping: MappingLike, what: str, *, sources: Sequence[str] = (), targets: Sequence[str] = ()
) -> dict[int, int]:
    """Each number's class, or `IGNORED`. `what` names the mapping in errors.

    It is a dict; a list, of the classes of 0, 1, 2, ...; such text as "7=0,8-9=1-2,10-12=ignore" or "3,4,1"; or a
    file: JSON, a table of pairs, or CVAT's labelmap.txt. A name from `sources` may stand on the left, and one from
    `targets` on the right.
    """
    found: dict[int, int] = {}
    with reading(f"the {what} {mapping}" if mapping_file(mapping) else f"the {what}"):
        for left, right in _pairs(mapping, sources, targets):
            values = _values(left, sources)
            for value, target in zip(values, _classes(right, targets, len(values)), strict=True):
                if found.setdefault(value, target) != target:
                    raise ShiftplugError(f"it gives {spelled(value)} two classes")
        if set(found.values()) <= {IGNORED}:
            raise ShiftplugError("it gives no class; write pairs such as 0=0,128=1,255=2")
    return dict(sorted(found.items()))


def mapping_file(mapping: object) -> Path | None:
    """The file that a mapping names, if it is not written out."""
    if isinstance(mapping, str):
        is_file = os.path.isfile(os.path.expanduser(mapping))  # noqa: PTH111, PTH113 - Path raises on long text
        return Path(mapping).expanduser() if is_file or re.search(r"\.[A-Za-z]{3,4}$", mapping) else None
    return Path(mapping).expanduser() if isinstance(mapping, os.PathLike) else None


def labelmap_classes(mapping: object) -> dict[str, tuple[int, ...]]:
    """The colour of each class, in order, if the mapping names a file in CVAT's format."""
    if (path := mapping_file(mapping)) is None or not path.is_file():
        return {}
    with reading(str(path)):
        return {name: rgb for name, rgb in read_labelmap(path.read_text(encoding="utf-8-sig")) if name != VOID}


def read_labelmap(text: str) -> list[tuple[str, tuple[int, ...]]]:
    """The names and colours of lines such as `car:250,50,83::`; or nothing, for text of another kind."""
    if not re.search(rf"(?m): *{_RGB.pattern} *(:|$)", text):
        return []
    table, found = read_table(text, lambda _: False, {"colorrgb"}, [lambda line: line.split(":")[:2]]), []
    for line, cells in table.rows():
        if not (colour := _RGB.fullmatch(cells[-1])):
            raise ShiftplugError(f"line {line}: it is not a name and a colour, such as car:250,50,83::")
        found.append((class_name(cells[0]), tuple(map(int, colour.groups()))))
    return found


def colour_value(red: int, green: int, blue: int) -> int:
    return red if red == green == blue else COLOURS + (red << 16 | green << 8 | blue)


def spelled(value: int) -> str:
    return f"#{value - COLOURS:06x}" if value >= COLOURS else str(value)


def _pairs(mapping: Any, sources: Sequence[str], targets: Sequence[str]) -> list[tuple[Any, Any]]:
    if (path := mapping_file(mapping)) is not None:
        if not path.is_file():
            raise ShiftplugError("it is not a file")
        mapping = path.read_text(encoding="utf-8-sig")
    if isinstance(mapping, str):
        if labelmap := read_labelmap(mapping):
            return [(rgb, IGNORED if name == VOID else _place(name, targets)) for name, rgb in labelmap]
        text = unicodedata.normalize("NFKC", mapping)
        if not text.lstrip().startswith(("{", "[")):
            return _from_text(text, {normalised_text(name) for name in (*sources, *targets, *_NO_CLASS)})
        mapping = json.loads(text)
    if isinstance(mapping, Mapping):
        return list(mapping.items())
    if not isinstance(mapping, Iterable) or isinstance(mapping, bytes | set | frozenset):
        raise ShiftplugError(f"it must be a dict, a list, text or a file, not {type(mapping).__name__}")
    listed = mapping.tolist() if hasattr(mapping, "tolist") else list(mapping)
    are_pairs = all(isinstance(each, list | tuple) and len(each) == 2 for each in listed)
    return [(left, right) for left, right in listed] if are_pairs else list(enumerate(listed))


def _from_text(text: str, names: set[str]) -> list[tuple[Any, Any]]:
    def is_value(cell: str) -> bool:
        is_number = plain_label(cell).isdecimal() or _RANGE.fullmatch(cell) or _COLOUR.fullmatch(cell)
        return bool(is_number) or normalised_text(cell) in names

    table = read_table(text, is_value, _HEADERS, _SEPARATORS)
    by_line, every_line = dict(table.rows()), text.splitlines()
    rows, lines = list(by_line.values()), [every_line[line - 1] for line in by_line] or [""]
    left, right = best_places(table.header, _FROM_COLUMNS), best_places(table.header, _TO_COLUMNS)
    if _ARROW.search(lines[0]) and not (left and right):  # 7=0,8=1
        rows = [_ARROW.split(pair) for line in lines for pair in re.split(r"[,;]", line) if pair.strip()]
    elif len(rows) == 1 and not table.header:  # 3,4,1
        return list(enumerate(rows[0]))
    elif len(table.names) == 1 and not (left or lines[0].strip().endswith(DELIMITERS)):  # a class on each line
        return list(enumerate(cells[0] for cells in rows))
    elif len(left) == len(right) == 1:  # two of several columns
        rows = [[cells[left[0]], cells[right[0]]] for cells in rows]
    if wrong := [row for row in rows if len(row) < 2 or any(row[2:]) or not all(row[:2])]:
        raise ShiftplugError(f"{' '.join(wrong[0]).strip()!r} is not a pair, such as 7=0")
    return [(row[0], row[1]) for row in rows]


def _classes(cell: Any, names: Sequence[str], count: int) -> Sequence[int]:
    """One for each of `count` values. A range gives each its own."""
    if (text := normalised_text(str(cell))) not in map(normalised_text, names):
        if plain_label(text) in _NO_CLASS:
            return [IGNORED] * count
        if _RANGE.fullmatch(text):
            if len(classes := _values(text, ())) != count:
                raise ShiftplugError(f"the range {text} has {len(classes)} classes, for {count} on its left")
            return classes
    return [_number(cell, names)] * count


def _values(cell: Any, names: Sequence[str]) -> Sequence[int]:
    text = str(cell).strip()
    if colour := _COLOUR.fullmatch(text):
        return [colour_value(*bytes.fromhex(colour[1]))]
    if isinstance(cell, tuple) and len(cell) == 3 and all(each in range(256) for each in cell):
        return [colour_value(*map(int, cell))]
    if ends := _RANGE.fullmatch(text):
        if int(ends[1]) > int(ends[2]):
            raise ShiftplugError(f"the range {text} runs backwards")
        return range(_number(ends[1], ()), _number(ends[2], ()) + 1)
    return [IGNORED if text == "-1" else _number(cell, names)]


def _number(cell: Any, names: Sequence[str]) -> int:
    if is_label(text := plain_label(normalised_text(str(cell)))):
        return int(text)
    return _place(str(cell).strip(), names, f"a whole number from 0 to {MAX_LABEL:,}")


def _place(name: str, names: Sequence[str], expected: str = "") -> int:
    if normalised_text(name) in (known := list(map(normalised_text, names))):
        return known.index(normalised_text(name))
    named = short_list(name for name in names if not name.isdecimal())
    raise ShiftplugError(f"{name!r} is not " + ", or ".join(filter(None, [expected, named and f"one of {named}"])))
