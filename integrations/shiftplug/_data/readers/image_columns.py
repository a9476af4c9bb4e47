"""Tables that have their images inside, as Hugging Face keeps them: in parquet files, or in a `Dataset`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from PIL import Image

from shiftplug._core.errors import ShiftplugError, short_list
from shiftplug._data.image_set import Findings
from shiftplug._data.labels import no_labels
from shiftplug._data.parts import Group, Part, ReadOptions, table_part
from shiftplug._data.readers.image_files import open_image
from shiftplug._data.readers.pictures import PictureSet
from shiftplug._data.spellings import (
    DOMAIN_COLUMNS,
    FILE_COLUMNS,
    LABEL_COLUMNS,
    SPLIT_COLUMNS,
    best_columns,
    choose_column,
    split_in,
    split_name,
)
from shiftplug._data.tables.cells import NO_LABEL, as_cell, clean_labels, to_labels

Encoded = Callable[[int], bytes | Path]  # a row's image file, or where it is


@dataclass(frozen=True, kw_only=True)
class ImageTable:
    source: str
    layout: str
    length: int
    columns: Sequence[str]
    image_columns: Sequence[str]
    class_names: Mapping[str, Sequence[str]]  # for each column that is declared to hold classes
    values: Callable[[str], Iterable[Any]]  # of a column
    images: Callable[[str], Encoded]  # of a column

    def parts(self, options: ReadOptions) -> Iterator[Part]:
        """One, or one for each value of a column of splits or domains."""
        if not self.length:
            raise ShiftplugError(f"{self.source} is empty")
        image_columns = best_columns(self.image_columns, FILE_COLUMNS) or self.image_columns
        images = self.images(self._column(options.file_column, image_columns, "--file-column"))
        column = self._label_column(options.label_column)
        cells = [""] * self.length if column is None else list(map(as_cell, self.values(column)))
        texts = clean_labels(cells, lambda row: f"{self.source}, row {row}")
        names = {str(label): name for label, name in enumerate(self.class_names.get(column or "", ()))}
        why = f"the column {column!r} of {self.source} is empty, or all -1"
        if column is None:
            why = (
                f"{self.source} has the columns {short_list(self.columns, 10)}; --label-column names that of the labels"
            )
        for group, rows in self._groups(column).items():
            if labelled := {row: text for row in rows if (text := texts[row]) is not None}:
                labels, lost = to_labels(list(labelled.values()), names), Counter({NO_LABEL: len(rows) - len(labelled)})
                findings = Findings(f"{self.layout}, labelled by column {column!r}", +lost)
            else:
                labels, findings = no_labels(len(rows)), Findings(self.layout)
            read = partial(
                _Rows, images, list(labelled) or rows, labels, self.source, options.black_and_white, findings
            )
            yield replace(table_part(read, group, labelled.values()), unlabelled="" if labelled else why)

    def _label_column(self, asked: str | None) -> str | None:
        declared = [name for name in self.class_names if name not in best_columns(self.class_names, DOMAIN_COLUMNS)]
        known = best_columns(self.columns, LABEL_COLUMNS[:1]) or declared or best_columns(self.columns, LABEL_COLUMNS)
        return self._column(asked, known, "--label-column") if known or asked else None

    def _column(self, asked: str | None, found: Sequence[str], flag: str) -> str:
        if asked is not None:
            return self.columns[choose_column(self.columns, asked, flag, self.source)]
        if len(found) != 1:
            listed = short_list(found or self.columns)
            raise ShiftplugError(f"{self.source} has the columns {listed}; choose with {flag}")
        return found[0]

    def _groups(self, label_column: str | None) -> dict[Group, list[int]]:
        others = [name for name in self.columns if name != label_column]
        domains, splits = (self._texts(best_columns(others, group)) for group in (DOMAIN_COLUMNS, SPLIT_COLUMNS))
        splits = list(map(cache(split_name), splits))
        if not any(map(split_in, set(splits))):
            splits = [""] * self.length
        groups = defaultdict(list)
        for row, group in enumerate(zip(domains, splits, strict=True)):
            groups[group].append(row)
        return groups if len(groups) > 1 else {("", ""): list(range(self.length))}

    def _texts(self, columns: Sequence[str]) -> list[str]:
        if not columns:
            return [""] * self.length
        names = dict(enumerate(self.class_names.get(columns[0], ())))
        return [names.get(value) or as_cell(value) for value in self.values(columns[0])]


class _Rows(PictureSet):
    def __init__(self, images: Encoded, rows: Sequence[int], *arguments: Any) -> None:
        super().__init__(*arguments)
        self.images, self.rows = images, rows

    def open(self, row: int) -> AbstractContextManager[Image.Image]:
        return open_image(self.images(self.rows[row]), f"in row {self.rows[row]} of {self.origin['source']}")


def file_in(cell: Any, folder: Path) -> bytes | Path:
    """A cell has the bytes of a file, or a record of its `bytes` and its `path`."""
    if isinstance(cell, dict):
        return cell.get("bytes") or (folder / cell["path"] if cell.get("path") else b"")
    return cell if isinstance(cell, bytes) else b""
