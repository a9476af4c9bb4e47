"""A mapping from numbers to classes, as it is typed or saved: for a mask's values, or for a model's outputs."""

import csv
import json
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from shiftplug._core.errors import ShiftplugError, describe_error, short_list
from shiftplug._core.files import PathLike
from shiftplug._data.annotations.base import IGNORED
from shiftplug._data.labels import MAX_LABEL
from shiftplug._data.spellings import best_columns, normalised_text

MappingLike = PathLike | Mapping[Any, Any] | Sequence[Any]
Pairs = list[tuple[Any, Any]]

COLOURS = 1 << 24  # a colour that is not grey has the value COLOURS + 0xRRGGBB
_NO_CLASS = ("-1", "ignore", "ignored", "none", "null", "-")
_ARROW = re.compile(r"->|=>|[=:]")
_COLOUR = re.compile(r"#([0-9a-f]{6})\b", re.I)
_COMMENT = re.compile(r"#(?![0-9a-fA-F]{6}\b|N/A|[A-Z/0]+[!?])")  # but not a colour, or a spreadsheet's error
_FROM_COLUMNS = ({"from", "source", "value", "maskvalue", "pixelvalue", "output", "colour", "color"}, {"id", "labelid"})
_TO_COLUMNS = ({"to", "target", "trainid"}, {"class", "classid", "classindex"})
_NUMBER = re.compile(r"\d+(\.\d*)?(e\+?\d+)?", re.I)  # as NumPy's savetxt writes them too
_RANGE = re.compile(r"(\d{1,18}) ?- ?(\d{1,18})")


def read_mapping(
    mapping: MappingLike, what: str, *, sources: Sequence[str] = (), targets: Sequence[str] = ()
) -> dict[int, int]:
    """Each number's class, or `IGNORED`. `what` names the mapping in errors.

    It is a dict; a list, of the classes of 0, 1, 2, ...; such text as "7=0,8=1,9-12=ignore" or "3,4,1"; or a file of
    JSON, or with a pair on each line. A name from `sources` may stand on the left, and one from `targets` on the right.
    """
    found: dict[int, int] = {}
    try:
        for left, right in _pairs(mapping, sources):
            target = IGNORED if _means_no_class(right, targets) else _number(right, targets)
            for value in _values(left, sources):
                if found.setdefault(value, target) != target:
                    raise ShiftplugError(f"it gives {spelled(value)} two classes")
        if set(found.values()) <= {IGNORED}:
            raise ShiftplugError("it gives no class; write pairs such as 0=0,128=1,255=2")
    except (OSError, ValueError, csv.Error, RecursionError) as error:
        reason = "it is not UTF-8 text; save it as that" if isinstance(error, UnicodeError) else describe_error(error)
        named = f" {mapping}" if mapping_file(mapping) else ""
        raise ShiftplugError(f"cannot read the {what}{named}: {reason}") from error
    return dict(sorted(found.items()))


def mapping_file(mapping: object) -> Path | None:
    """The file that a mapping names, if it is not written out."""
    if isinstance(mapping, str):
        is_file = os.path.isfile(os.path.expanduser(mapping))  # noqa: PTH111, PTH113 - Path raises on long text
        return Path(mapping).expanduser() if is_file or re.search(r"\.[A-Za-z]{3,4}$", mapping) else None
    return Path(mapping).expanduser() if isinstance(mapping, os.PathLike) else None


def colour_value(red: int, green: int, blue: int) -> int:
    return red if red == green == blue else COLOURS + (red << 16 | green << 8 | blue)


def spelled(value: int) -> str:
    return f"#{value - COLOURS:06x}" if value >= COLOURS else str(value)


def _pairs(mapping: Any, sources: Sequence[str]) -> Pairs:
    if (path := mapping_file(mapping)) is not None:
        if not path.is_file():
            raise ShiftplugError("it is not a file")
        mapping = path.read_text(encoding="utf-8-sig")
    if isinstance(mapping, str):
        text = unicodedata.normalize("NFKC", mapping).strip()
        if not text.startswith(("{", "[")):
            return _from_text(text, sources)
        mapping = json.loads(text)
    if isinstance(mapping, Mapping):
        return list(mapping.items())
    if not isinstance(mapping, Iterable) or isinstance(mapping, bytes | set | frozenset):
        raise ShiftplugError(f"it must be a dict, a list, text or a file, not {type(mapping).__name__}")
    listed = mapping.tolist() if hasattr(mapping, "tolist") else list(mapping)
    are_pairs = all(isinstance(each, list | tuple) and len(each) == 2 for each in listed)
    return [(left, right) for left, right in listed] if are_pairs else list(enumerate(listed))


def _from_text(text: str, sources: Sequence[str]) -> Pairs:
    lines = [line.strip() for line in text.splitlines()]
    lines = [line for line in lines if line.strip(",;\t ") and not _COMMENT.match(line)]
    if lines and lines[0].lower().startswith("sep="):  # Excel's
        lines = lines[1:]
    if any(map(_ARROW.search, lines)):
        rows = [_ARROW.split(pair) for line in lines for pair in re.split(r"[,;]", line) if pair.strip()]
    else:
        rows = list(map(_cells, lines))
        if len(rows) == 1:
            return list(enumerate(rows[0] if rows[0][-1] else rows[0][:-1]))
        if any(len(row) > 1 for row in rows):
            rows = _below_the_header(rows, sources)
        if all(len(row) == 1 for row in rows):
            return list(enumerate(row[0] for row in rows))
    if wrong := [row for row in rows if len(row) < 2 or any(row[2:]) or not all(row[:2])]:
        raise ShiftplugError(f"{' '.join(wrong[0]).strip()!r} is not a pair, such as 7=0")
    return [(row[0], row[1]) for row in rows]


def _cells(line: str) -> list[str]:
    delimiter = next((each for each in "\t;," if each in line), " ")
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _below_the_header(rows: list[list[str]], sources: Sequence[str]) -> list[list[str]]:
    """The two columns that it names, if it does. A title may stand above it."""
    above = list(takewhile(lambda row: _is_header(row, sources), rows))
    header, rows = above[-1] if above else [], rows[len(above) :]
    left, right = best_columns(header, _FROM_COLUMNS), best_columns(header, _TO_COLUMNS)
    if len(left) != 1 or len(right) != 1:
        return rows
    places = header.index(left[0]), header.index(right[0])
    return [[row[place] for place in places if place < len(row)] for row in rows]


def _is_header(row: Sequence[str], sources: Sequence[str]) -> bool:
    has_a_value = any(_NUMBER.match(cell) or _COLOUR.match(cell) for cell in row)
    return not (has_a_value or row[0].startswith("#")) and normalised_text(row[0]) not in map(normalised_text, sources)


def _means_no_class(cell: Any, names: Sequence[str]) -> bool:
    return (text := normalised_text(str(cell))) in _NO_CLASS and text not in map(normalised_text, names)


def _values(cell: Any, names: Sequence[str]) -> Iterable[int]:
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
    text = normalised_text(str(cell))
    if _NUMBER.fullmatch(text) and float(text) <= MAX_LABEL and float(text).is_integer():
        return int(float(text))
    if text in (known := list(map(normalised_text, names))):
        return known.index(text)
    named = short_list(name for name in names if not name.isdecimal())
    raise ShiftplugError(
        f"{str(cell).strip()!r} is not a whole number from 0 to {MAX_LABEL:,}" + f", or one of {named}" * bool(named)
    )
