"""A list of class names, one for each output of a model, from Python or from a file."""

import csv
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from shiftplug._core.errors import ShiftplugError, describe_error
from shiftplug._core.files import PathLike

ClassList = PathLike | Sequence[str] | Mapping[Any, Any]

_WNID = re.compile(r"(n\d{8})(?:[\s,:]+(.*))?")
_NUMBERED = re.compile(r"(\d+)(?:\s*[,;:]\s*|\s+)(.+)")
_JSON_KEYS = ("id2label", "label2id", "class_to_idx", "idx_to_class", "label_names", "classes", "labels", "names")
_LARGEST_ID = 100_000
_HEADER = re.compile(r"((class|label|category)[ _]?)?(names?|index|idx|id)|class(es)?|labels?|category|wnid|", re.I)

NO_CLASS = "N/A"  # the name of an id that a detector does not use


def read_class_list(classes: ClassList, *, by_id: bool = False) -> tuple[list[str], list[str] | None]:
    """The names in the order of the outputs, and their WordNet ids (wnids) if each has one.

    With `by_id`, as for a detector, each name stays at its own number, and the numbers may have gaps.
    """
    is_file = isinstance(classes, str | os.PathLike)
    try:
        if isinstance(classes, str | os.PathLike):
            entries = _read(Path(classes).expanduser(), by_id)
        else:
            entries = _entries(classes, by_id)
        if not entries:
            raise ShiftplugError("it names no class")
        if "" in entries:
            raise ShiftplugError(f"the name of class {entries.index('')} is blank")
    except (OSError, ValueError, csv.Error, RecursionError) as error:
        reason = "it is not UTF-8 text; save it as that" if isinstance(error, UnicodeError) else describe_error(error)
        raise ShiftplugError(
            f"cannot read {f'the class list {classes}' if is_file else 'classes'}: {reason}"
        ) from error
    with_ids = [found for entry in entries if (found := _WNID.fullmatch(entry))]
    if len(with_ids) < len(entries):
        return entries, None
    return [found[2] or found[1] for found in with_ids], [found[1] for found in with_ids]


def _read(path: Path, by_id: bool) -> list[str]:
    if not path.is_file():
        raise ShiftplugError("it is not a file; give a text file with one name on each line, or a JSON or CSV file")
    text = path.read_text(encoding="utf-8-sig").strip()
    if path.suffix.lower() == ".json" or re.match(r'\{|\[\s*"', text):
        return _entries(json.loads(text), by_id)
    lines = [line.strip() for line in text.splitlines()]
    if path.suffix.lower() in (".csv", ".tsv") and lines:
        return _from_table(lines, by_id)
    numbered = [(found[1], found[2]) for line in lines if (found := _NUMBERED.fullmatch(line))]
    if len(numbered) == len(lines) and _are_valid_indices([int(index) for index, _ in numbered], by_id):
        return _in_order(numbered, by_id)
    return lines


def _from_table(lines: list[str], by_id: bool) -> list[str]:
    """Columns of indices, wnids and names, in any order. Only the names are needed."""
    delimiter = next((each for each in "\t;" if each in lines[0]), ",")
    rows = [[cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter) if any(row)]
    if len(rows) == 1:
        return rows[0]
    numbers_begin = len(rows) > 1 and not any(map(str.isdecimal, rows[0])) and any(map(str.isdecimal, rows[1]))
    if rows and (all(map(_HEADER.fullmatch, rows[0])) or (numbers_begin and len(rows[0]) > 1)):
        rows = rows[1:]
    if len({len(row) for row in rows}) > 1:
        raise ShiftplugError("its rows differ in their number of columns; put a name that has a comma in quotes")
    columns = list(zip(*rows, strict=True))
    indices = next((each for each in columns if len(columns) > 1 and all(map(str.isdecimal, each))), None)
    ids = [each for each in columns if all(map(_WNID.fullmatch, each))]
    names = [each for each in columns if each is not indices and each not in ids]
    entries = [" ".join(cells) for cells in zip(*ids[:1], *names[:1], strict=True)]
    return entries if indices is None else _in_order(zip(indices, entries, strict=True), by_id)


def _entries(content: Any, by_id: bool) -> list[str]:
    if not isinstance(content, Mapping):
        if not isinstance(content, Iterable) or isinstance(content, str | bytes | set | frozenset):
            raise ShiftplugError(f"it must be a list of names in order, or a file, not {type(content).__name__}")
        return [_entry(each) for each in content]
    for key in _JSON_KEYS:
        if isinstance(content.get(key), Mapping | list):
            return _entries(content[key], by_id)
    if by_id and isinstance(listed := content.get("categories"), list) and all(map(_is_category, listed)):
        return _in_order(((each["id"], each["name"]) for each in listed), by_id)
    if all(type(index) is int for index in content.values()):
        return _in_order(((index, name) for name, index in content.items()), by_id)
    if all(str(index).isdecimal() for index in content):
        return _in_order(content.items(), by_id)
    raise ShiftplugError("it must map each index to a name, or each name to an index, or have the key id2label")


def _entry(name: Any) -> str:
    if isinstance(name, list | tuple) and len(name) == 2 and _WNID.fullmatch(str(name[0])):  # imagenet_class_index
        return f"{name[0]} {name[1]}"
    if name is None or isinstance(name, list | tuple | Mapping):
        raise ShiftplugError(f"a class's name must be text, not {type(name).__name__}")
    return str(name).strip()


def _is_category(entry: Any) -> bool:
    """As in a COCO JSON file."""
    return isinstance(entry, Mapping) and type(entry.get("id")) is int and "name" in entry


def _are_valid_indices(indices: list[int], by_id: bool) -> bool:
    if by_id:
        return len(set(indices)) == len(indices) and all(0 <= index <= _LARGEST_ID for index in indices)
    return sorted(indices) in (list(range(len(indices))), list(range(1, len(indices) + 1)))


def _in_order(pairs: Iterable[tuple[Any, Any]], by_id: bool) -> list[str]:
    numbered = sorted((int(index), _entry(name)) for index, name in pairs)
    if not _are_valid_indices([index for index, _ in numbered], by_id):
        raise ShiftplugError("its indices have a gap or a repeat; give one name for each of 0, 1, 2, ...")
    if by_id and (names := dict(numbered)):
        return [names.get(index, NO_CLASS) for index in range(max(names) + 1)]
    return [name for _, name in numbered]
