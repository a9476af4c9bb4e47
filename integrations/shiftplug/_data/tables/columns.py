"""Which row of a table is its header, and which columns have the files, the labels, the splits and the domains."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from shiftplug._core.errors import ShiftplugError, short_list
from shiftplug._data.labels import is_label
from shiftplug._data.parts import ReadOptions
from shiftplug._data.spellings import (
    DOMAIN_COLUMNS,
    FILE_COLUMNS,
    IMAGE_ENDINGS,
    LABEL_COLUMNS,
    OTHER_COLUMNS,
    SPLIT_COLUMNS,
    best_columns,
    choose_column,
    compact_name,
    ending,
    split_in,
)
from shiftplug._data.tables.cells import plain_label
from shiftplug._data.tables.rows import HEAD_ROWS, Row, Table, readings

IsImage = Callable[[str], bool]
_ONE_HOT = {"", "0", "1", "0.0", "1.0"}
_KNOWN = set[str]().union(*FILE_COLUMNS, *LABEL_COLUMNS)


@dataclass(frozen=True)
class Head:
    """The first rows of a table that names images. Where it has no header, the columns are called 1, 2, 3, ..."""

    table: Table
    header: list[str]
    has_header: bool
    rows: list[Row]
    file_columns: list[int]  # those that name the most images

    def cells(self, column: int) -> list[str]:
        return [cells[column] if column < len(cells) else "" for _, cells in self.rows]

    @property
    def has_endings(self) -> bool:
        return any(looks_like_a_file(cell) for column in self.file_columns for cell in self.cells(column))

    @property
    def names_its_labels(self) -> bool:
        return bool(best_columns(self.header, LABEL_COLUMNS))


@dataclass(frozen=True)
class Columns:
    file: int
    labels: list[int]  # none, one, or a column of 0 and 1 for each class
    names: int | None  # of the classes, beside their numbers
    split: int | None
    domain: int | None


def looks_like_a_file(cell: str) -> bool:
    return ending(cell) in IMAGE_ENDINGS


def read_head(path: Path, is_image: IsImage, options: ReadOptions) -> Head | None:
    """By the separator under which a column names the most images. None if no column names any."""
    best: tuple[tuple[int, bool], Table, list[Row], int] | None = None
    for table in readings(path):
        rows = list(islice(table.rows(), HEAD_ROWS))
        hits = [_hits(rows, column, is_image) for column in range(max((len(cells) for _, cells in rows), default=0))]
        if any(hits) and (best is None or (max(hits), len(hits) > 1) > best[0]):
            best = (max(hits), len(hits) > 1), table, rows, hits.index(max(hits))
    if best is None:
        return None
    _, table, rows, column = best
    at, start = (0, 1) if table.separator is None else _find_header(rows, column, is_image, options)
    rows, header = rows[start:], [str(n + 1) for n in range(len(rows[start][1]))] if at is None else rows[at][1]
    hits = [_hits(rows, column, is_image) for column in range(len(header))]
    if not any(hits):
        return None
    # Numbers that label the images, or count the rows, may be the names of images too.
    most = [column for column, count in enumerate(hits) if count == max(hits)]
    named = [column for column, count in enumerate(hits) if count and header[column] in _named(header, options)]
    return Head(table, header, at is not None, rows, named or most)


def _named(header: Sequence[str], options: ReadOptions) -> list[str]:
    groups = FILE_COLUMNS if options.file_column is None else [{compact_name(options.file_column)}]
    return [name for name in header if best_columns([name], groups)]


def _hits(rows: Sequence[Row], column: int, is_image: IsImage) -> int:
    return sum(map(is_image, {cells[column] for _, cells in rows if column < len(cells) and cells[column]}))


def _find_header(rows: Sequence[Row], column: int, is_image: IsImage, options: ReadOptions) -> tuple[int | None, int]:
    """The index of the header, if there is one, and of the first row of data. Rows above them are a title."""
    known = _KNOWN | {compact_name(name) for name in (options.file_column, options.label_column) if name}
    data = [column < len(cells) and (looks_like_a_file(cells[column]) or is_image(cells[column])) for _, cells in rows]
    familiar = [0 if data[at] else sum(compact_name(cell) in known for cell in row[1]) for at, row in enumerate(rows)]
    first = data.index(True)
    width = max(len(cells) for _, cells in rows[first : first + 5])
    above = [at for at in range(len(rows) - 1) if familiar[at] and len(rows[at][1]) >= min(width, 2)]
    if above and (at := max(above, key=lambda at: (familiar[at], at <= first, at if at <= first else -at))) < first + 5:
        return at, at + 1
    if first and len(rows[first - 1][1]) >= width and not rows[first - 1][1][0].startswith("#"):
        return first - 1, first
    return None, first


def choose_columns(head: Head, options: ReadOptions) -> Columns:
    """Where more than one could be meant, refuse, and name the flag."""
    file = _file_column(head, options)
    free = [at for at in range(len(head.header)) if at != file]
    split = _first(head, [at for at in free if any(map(split_in, head.cells(at)))], SPLIT_COLUMNS)
    domain = _first(head, free, DOMAIN_COLUMNS)
    if options.label_column is not None:
        label = choose_column(head.header, options.label_column, "--label-column", str(head.table.path))
        return Columns(file, [label], None, *(None if at == label else at for at in (split, domain)))
    free = [at for at in free if at not in (split, domain)]
    labels, names = _label_columns(head, free)
    return Columns(file, labels, names, split, domain)


def _first(head: Head, among: Sequence[int], groups: Sequence[set[str]]) -> int | None:
    return next(iter(_best(head, among, groups)), None)


def _best(head: Head, among: Sequence[int], groups: Sequence[set[str]]) -> list[int]:
    names = best_columns((head.header[at] for at in among), groups)
    return [at for at in among if head.header[at] in names]


def _file_column(head: Head, options: ReadOptions) -> int:
    if options.file_column is not None:
        return choose_column(head.header, options.file_column, "--file-column", str(head.table.path))
    found = [at for at in head.file_columns if any(map(looks_like_a_file, head.cells(at)))] or head.file_columns
    found = _best(head, found, FILE_COLUMNS) or [at for at in found if not _counts_rows(head, at)] or found
    if len(found) > 1 and head.has_header:
        listed = short_list(repr(head.header[at]) for at in found)
        raise ShiftplugError(f"{head.table.path} has several columns of images, {listed}; give --file-column")
    return found[0]


def _counts_rows(head: Head, column: int) -> bool:
    return compact_name(head.header[column]) in ("", "index", "unnamed0", "row", "no")


def _label_columns(head: Head, free: Sequence[int]) -> tuple[list[int], int | None]:
    numeric = {at for at in free if all(is_label(plain_label(cell)) for cell in head.cells(at) if cell)}
    if best := _best(head, free, LABEL_COLUMNS):
        known = [at for at in free if _best(head, [at], LABEL_COLUMNS)]
        alike = [at for at in dict.fromkeys([best[0], *known]) if _one_to_one(head.cells(best[0]), head.cells(at))]
        if set(best) <= set(alike):
            numbers, names = [at for at in alike if at in numeric], [at for at in alike if at not in numeric]
            return [(numbers or names)[0]], names[0] if numbers and names else None
        free = best
    else:
        free = [at for at in free if not (_counts_rows(head, at) or _best(head, [at], [*FILE_COLUMNS, OTHER_COLUMNS]))]
        free = [at for at in free if len(set(head.cells(at))) < max(len(head.rows), 20)]  # or each image is a class
        if not head.has_header and len(words := [at for at in free if at not in numeric]) == 1:
            return words, None  # the others are a box, as in Tiny-ImageNet
        if len(free) < 2 or (head.has_header and all(set(head.cells(at)) <= _ONE_HOT for at in free)):
            return list(free), None
    listed = short_list((repr(head.header[at]) for at in free), 10)
    raise ShiftplugError(
        f"the labels of {head.table.path} could be in any of the columns {listed}; give --label-column"
    )


def _one_to_one(one: Sequence[str], other: Sequence[str]) -> bool:
    return len(set(one)) == len(set(other)) == len(set(zip(one, other, strict=True)))
