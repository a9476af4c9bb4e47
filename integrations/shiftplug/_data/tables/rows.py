"""`read_table`: the header and the rows of a CSV, TSV, text, JSON Lines or parquet file, as text.

Tables of labels, class lists and mask maps are all read here. The library `csv` parses them: unlike pandas, it takes
rows of any width, such as a title, and tells each row's line.
"""

import csv
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from itertools import chain, islice
from pathlib import Path
from typing import Any

from shiftplug._core.errors import ShiftplugError, describe_error, one_line, short_list
from shiftplug._data.spellings import compact_name, ending, looks_like_a_file
from shiftplug._data.tables.cells import SPREADSHEET_ERROR, as_cell

TABLE_ENDINGS = ("csv", "tsv", "txt", "jsonl", "ndjson", "parquet")
DELIMITERS = ("\t", ";", "|", ",")  # the comma is last, since names often have one
_HEAD_ROWS = 300  # the first rows, from which the separator and the columns are recognised
_END = "\0"  # put after the last line, where it reads as a blank row

Row = tuple[int, list[str]]  # its line, and its cells
Separator = str | Callable[[str], list[str]]  # a delimiter of CSV, or a function that splits a line
IsKey = Callable[[str], bool]


@dataclass(frozen=True)
class Table:
    """Cells have no spaces around them. Every row has one for each column."""

    header: list[str]  # empty if it has none
    head: list[Row]  # the first rows of data
    rows: Callable[[], Iterator[Row]]  # all of them

    @property
    def names(self) -> list[str]:
        """Without a header, the columns are called 1, 2, 3, ..."""
        return self.header or [str(at + 1) for _, cells in self.head[:1] for at in range(len(cells))]

    def column(self, at: int) -> list[str]:
        """Its first cells."""
        return [cells[at] for _, cells in self.head]

    def listed(self, columns: Iterable[int]) -> str:
        """Their names, for a message."""
        return short_list((repr(self.names[at]) for at in columns), 10)


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Refuse with a message that names what could not be read."""
    try:
        yield
    except UnicodeError as error:
        raise ShiftplugError(f'cannot read {what}: it is not UTF-8 text; in Excel, save it as "CSV UTF-8"') from error
    except (OSError, ValueError, csv.Error, RecursionError) as error:
        raise ShiftplugError(f"cannot read {what}: {describe_error(error)}") from error


def read_table(
    source: Path | str, is_key: IsKey, known: Collection[str], separators: Sequence[Separator] = DELIMITERS
) -> Table:
    """Read a file, or text, without its title, comments and blank rows. Call it, and `rows`, inside `reading`.

    Args:
        source: The file, or the text itself.
        is_key: Whether a cell says what its row is about: an image, a class's number, or a mask's value.
        known: Compact names of columns, by which a header is recognised.
        separators: The one that gives a column the most keys is used; of equals, the first that splits most rows.
    """
    is_key = cache(is_key)
    heads = {read: list(islice(read(), _HEAD_ROWS)) for read in _readings(source, separators, is_key)}
    read, head = max(heads.items(), key=lambda reading: _fit(reading[1], is_key))
    counts = key_counts(head, is_key)
    key = _KeyColumn(counts.index(max(counts)) if any(counts) else None, is_key)
    header_line, header = head[0] if head and _has_fields(source) else _find_header(head, key, known)

    def data_rows(rows: Iterable[Row], check: bool) -> Iterator[Row]:
        width = len(header)
        for line, cells in rows:
            if line <= header_line or key.is_comment(cells) or (key.at is not None and cells == header):
                continue
            width = width or len(cells)
            if check and len(cells) > width:
                raise ShiftplugError(
                    f"line {line}: it has {len(cells)} cells, and the table has {width} columns; put quotes around a "
                    "cell with a separator"
                )
            yield line, cells if len(cells) == width else (cells + [""] * width)[:width]

    return Table(header, list(data_rows(head, check=False)), lambda: data_rows(read(), check=True))


def key_counts(rows: Sequence[Row], is_key: IsKey) -> list[int]:
    """How many different keys each column has."""
    width = max((len(cells) for _, cells in rows), default=0)
    columns = ({cells[at] for _, cells in rows if at < len(cells)} - {""} for at in range(width))
    return [sum(map(is_key, column)) for column in columns]


def _fit(rows: Sequence[Row], is_key: IsKey) -> tuple[int, bool]:
    return max(key_counts(rows, is_key), default=0), 2 * sum(len(cells) > 1 for _, cells in rows) >= len(rows)


@dataclass(frozen=True)
class _KeyColumn:
    """The column with the most keys. It tells rows of data from titles and comments."""

    at: int | None
    is_key: IsKey

    def is_data(self, cell: str) -> bool:
        return self.is_key(cell) or looks_like_a_file(cell) or bool(SPREADSHEET_ERROR.fullmatch(cell))

    def has_key(self, cells: list[str]) -> bool:
        return self.at is not None and self.at < len(cells) and self.is_data(cells[self.at])

    def is_comment(self, cells: list[str]) -> bool:
        return cells[0].startswith(("# " if self.at is None else "#", "```")) and not self.has_key(cells)


def _find_header(rows: Sequence[Row], key: _KeyColumn, known: Collection[str]) -> Row:
    """The last line above the data, and the header if there is one. What stands above a header is a title."""
    first = next((at for at, (_, cells) in enumerate(rows) if key.has_key(cells)), 0)
    width = max((len(cells) for _, cells in rows[first : first + 5]), default=0)

    def below_a_title(at: int) -> bool:
        line, above = rows[at - 1]
        is_phrase = " " in above[0] or compact_name(above[0]) in known
        return line + 1 < rows[at][0] or len(above) < len(rows[at][1]) or (at == 1 and is_phrase)

    # The row with the most known names wins; of equals, the nearest to the data.
    known_names = {
        at: sum(compact_name(cell) in known for cell in cells)
        for at, (_, cells) in enumerate(rows[: first + 5])
        if not key.has_key(cells) and len(cells) >= min(width, 2) and (at <= first or below_a_title(at))
    }
    if any(known_names.values()):
        return rows[max(known_names, key=lambda at: (known_names[at], at if at <= max(first, 1) else -at))]
    # A row of data whose key has a typing error must be refused, and not be taken for a header.
    above = [(line, cells) for line, cells in rows[:first] if not key.is_comment(cells)]
    while above and (width == 1 or (len(above[-1][1]) == width and any(map(key.is_data, above[-1][1])))):
        above.pop()
    line, cells = above[-1] if above else (0, [])
    return line, cells if len(cells) >= width else []


def _has_fields(source: Path | str) -> bool:
    return isinstance(source, Path) and ending(source.name) in ("json", "jsonl", "ndjson", "parquet")


def _readings(source: Path | str, separators: Sequence[Separator], is_key: IsKey) -> list[Callable[[], Iterator[Row]]]:
    if isinstance(source, Path) and _has_fields(source):
        return [lambda: _trimmed((_parquet_rows if ending(source.name) == "parquet" else _json_rows)(source))]
    declared = re.fullmatch(r"sep=(.)\W*", next(_lines(source), ""), re.I)  # for Excel
    chosen = [declared[1]] if declared and declared[1] in separators else separators
    return [partial(_text_rows, source, separator, is_key, bool(declared)) for separator in chosen]


def _lines(source: Path | str) -> Iterator[str]:
    if isinstance(source, str):
        yield from source.splitlines(keepends=True)
        return
    with source.open(encoding="utf-8-sig", newline="") as file:
        if "\0" in file.read(4):  # UTF-16 can pass for UTF-8
            raise UnicodeError
        file.seek(0)
        yield from file


def _text_rows(source: Path | str, separator: Separator, is_key: IsKey, skip_first: bool) -> Iterator[Row]:
    lines = _lines(source)
    rows = _csv_rows(lines, separator, is_key) if isinstance(separator, str) else enumerate(map(separator, lines), 1)
    return _trimmed(islice(rows, skip_first, None))


def _csv_rows(lines: Iterable[str], delimiter: str, is_key: IsKey) -> Iterator[Row]:
    """The lines of a wrapped cell are joined by a space. An unclosed quote wraps whole rows, or the end of the file."""
    reader, line = csv.reader(chain(lines, ["\n", _END]), delimiter=delimiter, skipinitialspace=True), 1
    for cells in reader:
        if reader.line_num > line:
            wrapped = [text for cell in cells for text in cell.splitlines()[1:] if delimiter in text]
            if cells[-1].endswith(f"\n{_END}") or any(
                is_key(each) for text in wrapped for each in text.split(delimiter)
            ):
                raise ShiftplugError(f"line {line}: it has an unclosed quote")
            cells = [" ".join(cell.split()) if len(cell.splitlines()) > 1 else cell for cell in cells]
        yield line, cells
        line = reader.line_num + 1


def _trimmed(rows: Iterable[Row]) -> Iterator[Row]:
    """Those that are not blank, without the spaces around each cell or the empty cells at the end."""
    for line, cells in rows:
        cells = [cell.strip().strip("\0") for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield line, cells


def _json_rows(path: Path) -> Iterator[Row]:
    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for line, text in enumerate(_lines(path), start=1):
            if text.strip():
                try:
                    yield line, {**json.loads(text)}
                except (ValueError, TypeError, RecursionError) as error:
                    raise ShiftplugError(f"line {line}: JSON Lines has one whole object on each line") from error

    head = list(islice(rest := records(), _HEAD_ROWS))
    keys = list(dict.fromkeys(key for _, record in head for key in record))
    yield 0, keys
    yield from ((line, [as_cell(record.get(key)) for key in keys]) for line, record in chain(head, rest))


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    """With a buffer, so that a large row group is never read whole."""
    try:
        parquet = import_module("pyarrow.parquet")
    except ImportError:
        raise ShiftplugError(f'to read {path}, pip install "shiftplug[parquet]"') from None
    try:
        with path.open("rb") as file:
            yield parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    except Exception as error:  # Arrow has several
        raise ShiftplugError(f"cannot read {path} as parquet; fetch or save it again ({one_line(error)})") from error


def _parquet_rows(path: Path) -> Iterator[Row]:
    with open_parquet(path) as file:
        yield 0, file.schema_arrow.names
        records = (record for batch in file.iter_batches(_HEAD_ROWS, use_threads=False) for record in batch.to_pylist())
        yield from enumerate((list(map(as_cell, record.values())) for record in records), start=1)
