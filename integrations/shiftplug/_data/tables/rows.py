"""The rows of a CSV, TSV, text, JSON Lines or parquet file, as text."""

import csv
import json
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from shiftplug._core.errors import ShiftplugError, one_line
from shiftplug._data.spellings import ending
from shiftplug._data.tables.cells import as_cell

TABLE_ENDINGS = ("csv", "tsv", "txt", "jsonl", "ndjson", "parquet")
HEAD_ROWS = 300  # the first rows, from which the columns are recognised
_SPACES, _LAST_SPACE = " ", "last space"
_SEPARATORS = (",", "\t", ";", "|", _SPACES, _LAST_SPACE)  # the last is for `my photo.jpg 3`

Row = tuple[int, list[str]]  # its line, and its cells


@dataclass(frozen=True)
class Table:
    """One way to read a file. Without a separator, the first row is surely the header."""

    path: Path
    separator: str | None

    def rows(self) -> Iterator[Row]:
        """Those that are not blank, without the spaces around each cell or the empty cells at the end."""
        try:
            for line, cells in self._raw_rows():
                cells = [cell.strip() for cell in cells]
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    yield line, cells
        except UnicodeError as error:
            raise ShiftplugError(
                f'{self.path} is not UTF-8 text; save it with that encoding, which Excel calls "CSV UTF-8"'
            ) from error
        except (csv.Error, OSError) as error:
            raise ShiftplugError(f"cannot read {self.path} as a table: {one_line(error)}") from error

    def _raw_rows(self) -> Iterator[Row]:
        if ending(self.path.name) == "parquet":
            yield from _parquet_rows(self.path)
            return
        with self.path.open(encoding="utf-8-sig", newline="") as file:
            if "\0" in file.read(64):  # UTF-16 can pass for UTF-8
                raise UnicodeError
            file.seek(0)
            if self.separator is None:
                yield from _json_rows(file, self.path)
            elif self.separator == _SPACES:
                yield from enumerate((line.split() for line in file), start=1)
            elif self.separator == _LAST_SPACE:
                yield from enumerate((line.rsplit(maxsplit=1) for line in file), start=1)
            else:
                reader = csv.reader(file, delimiter=self.separator, skipinitialspace=True)
                yield from ((reader.line_num, cells) for cells in reader)


def readings(path: Path) -> list[Table]:
    """The ways in which a file may be read, the likeliest first."""
    has_keys = ending(path.name) in ("json", "jsonl", "ndjson", "parquet")
    return [Table(path, separator) for separator in ([None] if has_keys else _SEPARATORS)]


def _json_rows(file: IO[str], path: Path) -> Iterator[Row]:
    def records() -> Iterator[tuple[int, dict[str, Any]]]:
        for line, text in enumerate(file, start=1):
            if text.strip():
                try:
                    yield line, {**json.loads(text)}
                except (ValueError, TypeError, RecursionError) as error:
                    raise ShiftplugError(
                        f"{path}, line {line}: JSON Lines has one whole object on each line"
                    ) from error

    head = list(islice(rest := records(), HEAD_ROWS))
    keys = list(dict.fromkeys(key for _, record in head for key in record))
    yield 0, keys
    yield from ((line, [as_cell(record.get(key)) for key in keys]) for line, record in chain(head, rest))


def open_parquet(path: Path) -> Any:
    """With a buffer, so that a large row group is never read whole."""
    try:
        parquet = import_module("pyarrow.parquet")
    except ImportError:
        raise ShiftplugError(f'to read {path}, pip install "shiftplug[parquet]"') from None
    try:
        return parquet.ParquetFile(path.open("rb"), buffer_size=2**20, pre_buffer=False)
    except Exception as error:  # Arrow has several
        raise _parquet_error(path, error) from error


def parquet_batches(path: Path, columns: list[str] | None, size: int) -> Iterator[Any]:
    file = open_parquet(path)
    try:
        yield from file.iter_batches(size, columns=columns, use_threads=False)
    except Exception as error:
        raise _parquet_error(path, error) from error
    finally:
        file.close(force=True)


def _parquet_error(path: Path, error: Exception) -> ShiftplugError:
    return ShiftplugError(f"cannot read {path} as parquet; fetch or save it again ({one_line(error)})")


def _parquet_rows(path: Path) -> Iterator[Row]:
    line = 0
    for batch in parquet_batches(path, None, HEAD_ROWS):
        if not line:
            yield 0, batch.schema.names
        for values in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            yield (line := line + 1), list(map(as_cell, values))
