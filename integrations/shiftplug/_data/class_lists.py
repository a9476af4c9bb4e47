"""A list of class names, one for each output of a model, from Python or from a file."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import Any

from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import PathLike
from shiftplug._data.annotations.mapping import VOID, read_labelmap
from shiftplug._data.labels import class_name, is_wnid
from shiftplug._data.spellings import best_places
from shiftplug._data.tables.cells import SPREADSHEET_ERROR, plain_label
from shiftplug._data.tables.rows import Table, read_table, reading

ClassList = PathLike | Sequence[str] | Mapping[Any, Any]

_WNID = re.compile(r"(n\d{8})(?:[\s,:]+(.*))?")
_NUMBERED = re.compile(r"(\d+)(?:\s*[,;:]\s*|\s+)(.+)")
_JSON_KEYS = ("id2label", "label2id", "class_to_idx", "idx_to_class", "label_names", "classes", "labels", "names")
_LARGEST_ID = 100_000
_INDEX_COLUMNS = (
    {"classid", "labelid", "categoryid", "classindex", "labelindex", "categoryindex", "classidx", "labelidx"},
    {"id", "label", "class", "category", "value", "pixelvalue"},
    {"index", "idx"},
)
_NAME_COLUMNS = (
    {"name", "names", "classname", "classnames", "labelname", "labelnames", "categoryname", "displayname"},
    {"class", "classes", "label", "labels", "category", "categories"},
)
_HEADERS = {"wnid"}.union(*_INDEX_COLUMNS, *_NAME_COLUMNS)
_PLAIN_HEADERS = set[str]().union(*_NAME_COLUMNS) - {"name", "label", "category"}  # those may be classes themselves

CLASS_LISTS = [f"{name}.{ending}" for name in ("classes", "class_names") for ending in ("txt", "json", "csv")]
CLASS_LISTS += ["_classes.csv", "id2label.json"]  # the names under which one is found beside the data
NO_CLASS = "N/A"  # the name of an id that a detector does not use


def files_called(names: Sequence[str], places: Sequence[Path]) -> Iterator[Path]:
    """In any letter case."""
    for place in places:
        with suppress(OSError):  # a folder above the data may be closed to the user
            found = {path.name.lower(): path for path in place.iterdir() if path.name.lower() in names}
            yield from (found[name] for name in names if name in found and found[name].is_file())


def read_class_list(classes: ClassList, *, by_id: bool = False) -> tuple[list[str], list[str] | None]:
    """The names in the order of the outputs, and their WordNet ids (wnids) if each has one.

    With `by_id`, as for a detector, each name stays at its own number, and the numbers may have gaps.
    """
    with reading(f"the class list {classes}" if isinstance(classes, str | os.PathLike) else "classes"):
        if isinstance(classes, str | os.PathLike):
            entries = _read(Path(classes).expanduser(), by_id)
        else:
            entries = _entries(classes, by_id)
        if not entries:
            raise ShiftplugError("it names no class")
        for index, entry in enumerate(entries):
            if not entry or SPREADSHEET_ERROR.fullmatch(entry):
                raise ShiftplugError(f"the name of class {index} is {entry or 'blank'}")
    with_ids = [found for entry in entries if (found := _WNID.fullmatch(entry))]
    if len(with_ids) < len(entries):
        return entries, None
    return [found[2] or found[1] for found in with_ids], [found[1] for found in with_ids]


def _read(path: Path, by_id: bool) -> list[str]:
    if not path.is_file():
        raise ShiftplugError("it is not a file; give a text file with one name on each line, or a JSON or CSV file")
    text = path.read_text(encoding="utf-8-sig")
    if path.suffix.lower() == ".json" or re.match(r'\s*(\{|\[\s*")', text):
        return _entries(json.loads(text), by_id)
    if labelmap := read_labelmap(text):
        return [name for name, _ in labelmap if name != VOID]
    table = read_table(text, lambda cell: plain_label(cell).isdecimal() or is_wnid(cell), _HEADERS)
    if path.suffix.lower() not in (".csv", ".tsv") and len(best_places(table.header, [_HEADERS])) < 2:
        # Each line is a name, which may have commas, as in `tench, Tinca tinca`.
        table = read_table(text, lambda _: False, _PLAIN_HEADERS, [lambda line: [line]])
    rows = dict(table.rows())  # by line
    if not rows or (len(rows) == 1 and not table.header):  # all the names may be on one line
        return next(iter(rows.values()), [])
    indices, entries = _columns(table, list(rows.values()))
    if indices is not None:
        for line, cell in zip(rows, indices, strict=True):
            if not cell.isdecimal():
                raise ShiftplugError(f"line {line}: {cell!r} is not a class's number, as the others are")
        return _in_order(zip(indices, entries, strict=True), by_id)
    if numbered := _numbered_lines(entries, by_id):
        return numbered
    first, lines = min(rows), text.split("\n")[: max(rows)]
    blank = next((line for line, content in enumerate(lines, start=1) if line > first and not content.strip()), None)
    if blank and not table.header and not all(map(_WNID.fullmatch, entries)):
        way_out = "give one, or delete the line and any title"
        raise ShiftplugError(f"line {blank}: the name of class {blank - first} is blank; {way_out}")
    return list(map(_entry, entries))


def _columns(table: Table, rows: list[list[str]]) -> tuple[list[str] | None, list[str]]:
    """The indices, if it has them, and each class's wnid and name. The header decides, or else the cells do."""
    header, columns = table.header, dict(enumerate(zip(*rows, strict=True)))
    wnids = [at for at, cells in columns.items() if all(map(is_wnid, cells))]
    others = {at: list(map(plain_label, cells)) for at, cells in columns.items() if at not in wnids}
    numbers = [at for at, cells in others.items() if 2 * sum(map(str.isdecimal, cells)) >= len(cells)]
    words = [at for at in others if at not in numbers and any(columns[at])]
    names = best_places(header, _NAME_COLUMNS[:1], others) or best_places(header, _NAME_COLUMNS, words)

    index = [at for at in numbers if at not in names and len(columns) > 1]
    if header and len(index) > 1:  # one counts the classes, and the rest may be colours
        counting = [at for at in index if set(map(str, range(1, len(rows)))) < set(others[at])]
        index = best_places(header, _INDEX_COLUMNS, index) or counting

    names = names or [at for at in words if not all(cell.startswith("#") for cell in columns[at])]  # not colours
    names = names or [at for at in numbers if at not in index[:1] and not wnids]
    if len(names) > 1 and header:
        listed = table.listed(names)
        raise ShiftplugError(f"the names could be in any of the columns {listed}; call only that column 'name'")
    entries = [" ".join(row[at] for at in (*wnids[:1], *names[:1])) for row in rows]
    return others[index[0]] if index else None, entries


def _numbered_lines(lines: list[str], by_id: bool) -> list[str]:
    """The names of lines such as `0: cat`; or none. Only above a class 0 is a line with no number surely a title."""
    below = list(dropwhile(lambda line: not _NUMBERED.fullmatch(line), lines))
    numbered = [(int(found[1]), found[2]) for line in below if (found := _NUMBERED.fullmatch(line))]
    indices = [index for index, _ in numbered]
    is_whole = len(numbered) == len(lines) or (len(numbered) == len(below) > 1 and 0 in indices)
    return _in_order(numbered, by_id) if is_whole and _are_valid_indices(indices, by_id) else []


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
    return class_name(" ".join(str(name).split()))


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
