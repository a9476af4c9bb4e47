"""Which columns of a table of labels have the files, the labels, the splits and the domains."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from shiftplug._core.errors import ShiftplugError, short_list
from shiftplug._data.labels import is_label
from shiftplug._data.parts import ReadOptions
from shiftplug._data.spellings import (
    DOMAIN_COLUMNS,
    FILE_COLUMNS,
    LABEL_COLUMNS,
    OTHER_COLUMNS,
    SPLIT_COLUMNS,
    best_places,
    choose_column,
    compact_name,
    looks_like_a_file,
    split_in,
)
from shiftplug._data.tables.cells import plain_label
from shiftplug._data.tables.rows import DELIMITERS, IsKey, Table, key_counts, read_table, reading

_ONE_HOT = {"": False, "0": False, "false": False, "1": True, "true": True}
_SEPARATORS = (*DELIMITERS, str.split, lambda line: line.rsplit(maxsplit=1))  # the last is for `my photo.jpg 3`


class NoLabelColumn(ShiftplugError):
    """Neither a table's name nor its header speaks of labels, and several columns could hold them."""


@dataclass(frozen=True)
class Columns:
    file: int
    labels: list[int]  # none, one, or a column of 0 and 1 for each class
    names: int | None  # of the classes, beside their numbers
    split: int | None
    domain: int | None


@dataclass(frozen=True)
class LabelTable:
    """A table that names images."""

    path: Path
    table: Table
    file_columns: list[int]  # those that name the most images

    @property
    def has_endings(self) -> bool:
        return any(looks_like_a_file(cell) for at in self.file_columns for cell in self.table.column(at))

    @property
    def names_its_labels(self) -> bool:
        return bool(best_places(self.table.header, LABEL_COLUMNS))

    def columns(self, options: ReadOptions) -> Columns:
        """Where more than one could be meant, refuse, and name the flag."""
        table, file = self.table, self._file_column(options)
        free = [at for at in range(len(table.names)) if at != file]
        splits = best_places(table.names, SPLIT_COLUMNS, [at for at in free if any(map(split_in, table.column(at)))])
        split, domain = next(iter(splits), None), next(iter(best_places(table.names, DOMAIN_COLUMNS, free)), None)
        if options.label_column is not None:
            label = choose_column(table.names, options.label_column, "--label-column", str(self.path))
            return Columns(file, [label], None, *(None if at == label else at for at in (split, domain)))
        labels, names = self._label_columns([at for at in free if at not in (split, domain)])
        return Columns(file, labels, names, split, domain)

    def _file_column(self, options: ReadOptions) -> int:
        table, found = self.table, self.file_columns
        if options.file_column is not None:
            return choose_column(table.names, options.file_column, "--file-column", str(self.path))
        found = [at for at in found if any(map(looks_like_a_file, table.column(at)))] or found
        found = best_places(table.names, FILE_COLUMNS, found) or self._without_row_numbers(found) or found
        if len(found) > 1 and table.header:
            raise ShiftplugError(
                f"{self.path} has several columns of images, {self._listed(found)}; give --file-column"
            )
        return found[0]

    def _label_columns(self, free: list[int]) -> tuple[list[int], int | None]:
        header, cells = self.table.header, {at: list(map(plain_label, self.table.column(at))) for at in free}
        numeric = {at for at in free if 2 * sum(map(is_label, cells[at])) > sum(map(bool, cells[at]))}
        if best := best_places(header, LABEL_COLUMNS, free):
            known = best_places(header, [set[str]().union(*LABEL_COLUMNS)], free)
            alike = [at for at in dict.fromkeys([*best, *known]) if _one_to_one(cells[best[0]], cells[at])]
            if not set(best) <= set(alike):
                raise ShiftplugError(self._several(best))
            numbers, names = [at for at in alike if at in numeric], [at for at in alike if at not in numeric]
            return [(numbers or names)[0]], names[0] if numbers and names else None
        other = best_places(header, [OTHER_COLUMNS.union(*FILE_COLUMNS)], free)
        free = [at for at in self._without_row_numbers(free) if at not in other]
        free = [at for at in free if len(set(cells[at])) < max(len(cells[at]), 20)]  # or each image is a class
        if len(free) < 2 or all(_is_one_hot(cells[at]) for at in free):
            return free, None
        if not header and len(words := [at for at in free if not any(map(is_label, cells[at]))]) == 1:
            return words, None  # the others are a box, as in Tiny-ImageNet
        raise (ShiftplugError if "label" in self.path.stem.lower() else NoLabelColumn)(self._several(free))

    def label(self, columns: Sequence[int], cells: Sequence[str], line: int) -> str:
        """That of a row with a column of 0 and 1 for each class. Without a header, those are the classes 0, 1, ..."""
        marks = {at: _ONE_HOT.get(plain_label(cells[at]).lower()) for at in columns if cells[at] not in ("0", "0.0")}
        marked = [at for at, mark in marks.items() if mark]
        if wrong := [cells[at] for at, mark in marks.items() if mark is None]:
            problem = f"{wrong[0]!r} is neither 0 nor 1"
        elif len(marked) > 1:
            problem = f"it is marked both {self.table.names[marked[0]]!r} and {self.table.names[marked[1]]!r}"
        elif marked:
            return self.table.header[marked[0]] if self.table.header else str(columns.index(marked[0]))
        elif self.table.header or not columns:
            return ""
        else:
            problem = "no column marks its class"
        raise ShiftplugError(
            f"line {line}: {problem}; give each image one class, or choose a column with --label-column"
        )

    def _without_row_numbers(self, among: Sequence[int]) -> list[int]:
        return [at for at in among if compact_name(self.table.names[at]) not in ("", "index", "unnamed0", "row", "no")]

    def _several(self, columns: Sequence[int]) -> str:
        return f"the labels of {self.path} could be in any of the columns {self._listed(columns)}; give --label-column"

    def _listed(self, columns: Sequence[int]) -> str:
        return short_list((repr(self.table.names[at]) for at in columns), 10)


def read_label_table(path: Path, is_image: IsKey, options: ReadOptions) -> LabelTable | None:
    """None if no column names an image."""
    asked = {compact_name(name) for name in (options.file_column, options.label_column) if name}
    with reading(str(path)):
        table = read_table(path, is_image, asked.union(*FILE_COLUMNS, *LABEL_COLUMNS), _SEPARATORS)
    if not any(counts := key_counts(table.head, is_image)):
        return None
    # Numbers that label the images, or count the rows, may be the names of images too.
    wanted = {compact_name(options.file_column)} if options.file_column else set[str]().union(*FILE_COLUMNS)
    named = best_places(table.header, [wanted], [at for at, count in enumerate(counts) if count])
    return LabelTable(path, table, named or [at for at, count in enumerate(counts) if count == max(counts)])


def _is_one_hot(cells: Sequence[str]) -> bool:
    """But for a few words, which are refused with their lines."""
    others = [cell for cell in cells if cell.lower() not in _ONE_HOT]
    return 2 * len(others) < len(cells) and not any(map(is_label, others))


def _one_to_one(one: Sequence[str], other: Sequence[str]) -> bool:
    return len(set(one)) == len(set(other)) == len(set(zip(one, other, strict=True)))
