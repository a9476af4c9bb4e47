"""The file of predictions. It only grows, by whole lines, and a row is one line."""

import csv
import io
import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from shiftplug._adaptation.prediction.predictor import Row
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.text import printable
from shiftplug._reports.exports import no_formula

COLUMNS = tuple(Row.__annotations__)
STANDARD_OUTPUT = Path("-")

_JSON_ENDINGS = (".jsonl", ".ndjson")


def check_ending(path: Path) -> None:
    if path != STANDARD_OUTPUT and path.suffix.lower() not in (".csv", *_JSON_ENDINGS):
        raise ShiftplugError(
            f"cannot tell the format of {path}; end it in .csv or .jsonl, or give - for standard output"
        )


class RowWriter:
    """`certain` bytes of the file are known to be right. Rows after those are matched as they come again, and kept."""

    def __init__(self, path: Path, certain: int = 0) -> None:
        self.path, self.size, self._is_json = path, certain, path.suffix.lower() in _JSON_ENDINGS
        self._stack, self._kept = ExitStack(), iter(list[bytes]())
        self._file: io.FileIO | None = None

    def __enter__(self) -> Self:
        if self.path != STANDARD_OUTPUT:
            (path := self.path.expanduser()).parent.mkdir(parents=True, exist_ok=True)
            self._file = self._stack.enter_context(path.open("ab", buffering=0))
            self._kept = self._whole_lines(self._stack.enter_context(path.open("r+b")))
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def _whole_lines(self, file: io.BufferedRandom) -> Iterator[bytes]:
        file.seek(self.size)
        for line in file:
            if not line.endswith(b"\n"):  # the power failed in the middle of it
                file.truncate(file.tell() - len(line))
                return
            yield line

    def write(self, rows: Sequence[Row]) -> None:
        header = [(_csv(COLUMNS),) * 2] if self.size == 0 and not self._is_json else []
        new = ""
        for line, start in (*header, *map(self._line, rows)):
            if (kept := next(self._kept, None)) is None:
                new += line
            elif kept.startswith(start.encode()):
                self.size += len(kept)
            else:
                raise ShiftplugError(f"{self.path} has rows of other frames; choose another --out, or add --overwrite")
        self._append(new)

    def _line(self, row: Row) -> tuple[str, str]:
        """The row, and the start of it that names its frame."""
        if self._is_json:
            return json.dumps(row) + "\n", json.dumps({"file": row["file"], "frame": row["frame"]})[:-1] + ","
        cells = [no_formula(printable(cell)) if isinstance(cell, str) else cell for cell in row.values()]
        return _csv(cells), _csv(cells[:2])[:-1] + ","

    def _append(self, text: str) -> None:
        if self._file is None:
            sys.stdout.write(text)
            sys.stdout.flush()
            self.size += len(text)
            return
        content = left = text.encode()
        try:
            while left:
                left = left[self._file.write(left) :]
        except OSError as error:
            self._file.truncate(self.size)  # a full disk takes a part of a row
            raise ShiftplugError(f"cannot write {self.path}: {error.strerror}") from None
        self.size += len(content)

    def sync(self) -> None:
        if self._file is not None:
            os.fsync(self._file.fileno())


def _csv(cells: Sequence[object]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerow(cells)
    return text.getvalue()
