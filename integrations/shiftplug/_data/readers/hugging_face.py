"""Tables with the images inside, as Hugging Face keeps them, and its `Dataset`. That library is never imported."""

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
from shiftplug._data.labels import Labels, no_labels
from shiftplug._data.parts import Group, Part, ReadOptions, table_part
from shiftplug._data.readers.image_files import Range, open_image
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
    def __init__(
        self, images: Encoded, rows: list[int], labels: Labels, source: str, ends: Range | None, findings: Findings
    ) -> None:
        super().__init__(labels, source, ends, findings)
        self.images, self.rows = images, rows

    def open(self, row: int) -> AbstractContextManager[Image.Image]:
        return open_image(self.images(self.rows[row]), f"in row {self.rows[row]} of {self.origin['source']}")


def file_in(cell: Any, folder: Path) -> bytes | Path:
    """A cell has the bytes of a file, or a record of its `bytes` and its `path`."""
    if isinstance(cell, dict):
        return cell.get("bytes") or (folder / cell["path"] if cell.get("path") else b"")
    return cell if isinstance(cell, bytes) else b""


def is_dataset(data: Any) -> bool:
    return hasattr(data, "column_names") and hasattr(data, "with_format") and hasattr(data, "__len__")


def has_stored_images(data: Any) -> bool:
    """Whether it is one Dataset whose items are its stored images, and not what a transform makes of them."""
    is_one = is_dataset(data) and not isinstance(data, dict)
    return is_one and data.format["type"] != "custom" and bool(_image_columns(data))


def label_names(data: Any) -> list[str] | None:
    """Those that a Dataset declares for its column of labels."""
    columns = best_columns(data.column_names, LABEL_COLUMNS) if is_dataset(data) else []
    return getattr(data.features[columns[0]], "names", None) if columns else None


def parts(data: Any, options: ReadOptions) -> list[Part]:
    if isinstance(data, dict):
        return [part.inside(str(name), split_in(name)) for name, each in data.items() for part in parts(each, options)]
    if not has_stored_images(data):
        raise ShiftplugError("the Dataset has a transform, or no column of the type Image; pass it on as it is")
    stored = data.with_format("arrow")
    table = ImageTable(
        source="the Dataset",
        layout="a Hugging Face Dataset",
        length=len(data),
        columns=data.column_names,
        image_columns=_image_columns(data),
        class_names={name: kind.names for name, kind in data.features.items() if hasattr(kind, "names")},
        values=lambda column: stored.select_columns([column])[:][column].to_pylist(),
        images=lambda column: partial(_image, stored.select_columns([column])),
    )
    return list(table.parts(options))


def _image_columns(data: Any) -> list[str]:
    return [name for name, kind in data.features.items() if type(kind).__name__ == "Image"]


def _image(stored: Any, row: int) -> bytes | Path:
    return file_in(stored[row][0][0].as_py(), Path())
