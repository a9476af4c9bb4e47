"""The one table structure, and its formats: terminal, CSV, Markdown and LaTeX. A user's names stay text in each."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import rich.table
from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.padding import Padding
from rich.text import Text

from shiftplug._core.errors import ShiftplugError, printable

WIDTH = 100  # of a table that is not printed to a terminal

Cell = str | float | None


@dataclass(frozen=True)
class Column:
    name: str
    values: Sequence[Cell]
    format: str | None = None  # of its numbers; None for a column of text
    stds: Sequence[float | None] = ()  # standard deviations, which follow the values
    marks: Sequence[str] = ()  # which come last
    group: str = ""  # what `--columns` calls it, if not by its name
    ranks: Sequence[int | None] = ()  # the first is shown in bold

    @property
    def is_empty(self) -> bool:
        return all(value in (None, "") for value in self.values)

    def is_best(self, row: int) -> bool:
        return bool(self.ranks) and self.ranks[row] == 1

    def cells(self, escape: Callable[[str], str], plus_minus: str, bold: str = "%s") -> list[str]:
        """The header, and then a cell for each row."""
        cells, spec = [escape(self.name)], self.format or ""
        for row, value in enumerate(self.values):
            cell = escape(value if isinstance(value, str) else "" if value is None else format(value, spec))
            if self.is_best(row):
                cell = bold % cell
            if self.stds and (std := self.stds[row]) is not None:
                cell += f" {plus_minus} {std:{spec.lstrip('+')}}"
            cells.append(cell + (self.marks[row] if self.marks else ""))
        return cells


@dataclass(frozen=True)
class Table:
    """Rich can print it. If it is too wide, it is continued below, where the `labels` are repeated."""

    title: str
    labels: Sequence[Column]  # that name a row
    columns: Sequence[Column]
    caption: str = ""
    legend: str = ""

    @property
    def fits(self) -> bool:
        return len(list(self._blocks(WIDTH))) == 1

    def records(self) -> list[dict[str, Cell]]:
        """Each row's plain values, for JSON and CSV."""
        named: dict[str, Sequence[Cell]] = {}
        for column in (*self.labels, *self.columns):
            parts = {"": column.values, " sd": column.stds, " mark": column.marks}
            named |= {column.name + ending: values for ending, values in parts.items() if values}
        return [dict(zip(named, row, strict=True)) for row in zip(*named.values(), strict=True)]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for number, columns in enumerate(self._blocks(options.max_width)):
            yield Text("\ncontinued" if number else printable(self.title), "bold")
            yield _rich_table([*self.labels, *columns])
        yield from (Text(printable(line), "dim") for line in (self.legend, self.caption) if line)

    def _blocks(self, width: int) -> Iterator[list[Column]]:
        room = width + 2 - min(_width(self.labels), width * 2 // 3)  # Rich wraps labels that are longer
        block: list[Column] = []
        for column in self.columns:
            if block and _width([*block, column]) > room:
                yield block
                block = []
            block.append(column)
        yield block


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]], *, left: int = 1) -> Table:
    """A table of ready cells. The columns after the first `left` hold numbers."""
    cells = [list(map(str, row)) for row in rows]
    columns = [Column(name, [row[n] for row in cells], None if n < left else "") for n, name in enumerate(header)]
    return Table(title, columns[:left], columns[left:])


def parse_columns(text: str | None, valid: Iterable[str]) -> list[str]:
    """The names in `--columns`. Their case is free, and `-` or `_` may stand for a space."""

    def key(name: str) -> str:
        return re.sub("[ _]", "-", name.strip().lower())

    names = {key(name): name for name in (*valid, "default", "all")}
    asked = [] if text is None else text.split(",")
    if unknown := [name for name in asked if key(name) not in names]:
        listed = ", ".join(name.replace(" ", "-") for name in names.values())
        raise ShiftplugError(f"unknown column {unknown[0]!r}; valid columns: {listed}")
    return [names[key(name)] for name in asked]


def select(columns: Sequence[Column], asked: Sequence[str], default: Sequence[str] = ("all",)) -> list[Column]:
    """Those that are `asked` for, in that order. An empty column is left out, unless it is asked for by name."""
    names = [each for name in asked or ["default"] for each in (default if name == "default" else [name])]
    chosen = {
        index: column
        for name in names
        for index, column in enumerate(columns)
        if name in (column.group or column.name, "all") and (not column.is_empty or (column.name in asked))
    }
    return list(chosen.values())


def as_text(*tables: Table) -> str:
    console = Console(file=(text := io.StringIO()), width=WIDTH, color_system=None, force_jupyter=False)
    for each in tables:
        console.print(each, "", sep="")
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines()).rstrip()


def _terminal_cells(column: Column) -> list[str]:
    """Spaces stand in for a shorter standard deviation or mark, so that the digits line up."""
    name, *cells = column.cells(printable, "+/-")
    tails = [len(cell.lstrip("+-0123456789.")) if column.stds or column.marks else 0 for cell in cells]
    return [name, *(cell + " " * (max(tails) - tail) for cell, tail in zip(cells, tails, strict=True))]


def _width(columns: Iterable[Column]) -> int:
    return sum(max(map(cell_len, _terminal_cells(column))) + 2 for column in columns)


def _rich_table(columns: Sequence[Column]) -> rich.table.Table:
    """Every cell is `Text`, so that it is never read as markup."""
    made = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    header, *rows = zip(*map(_terminal_cells, columns), strict=True)
    for name, column in zip(header, columns, strict=True):
        made.add_column(Text(name), justify="left" if column.format is None else "right", overflow="fold")
    for row, cells in enumerate(rows):  # Rich would drop the spaces that end a right-aligned text
        texts = [Text(cell.rstrip(), "bold" * each.is_best(row)) for cell, each in zip(cells, columns, strict=True)]
        made.add_row(*(Padding(text, (0, len(cells[n]) - len(text), 0, 0)) for n, text in enumerate(texts)))
    return made


def as_csv(header: Iterable[str], rows: Iterable[Iterable[Cell]]) -> str:
    """Numbers have up to four decimals."""

    def cell(value: Cell) -> str:
        return no_formula(value) if isinstance(value, str) else "" if value is None else f"{round(value, 4):z.10g}"

    csv.writer(text := io.StringIO()).writerows(map(cell, row) for row in (header, *rows))
    return text.getvalue()


def no_formula(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    cell = re.sub(r"[^\n\t]+", lambda part: printable(part[0]), text)  # CSV can hold those two as they are
    return f"'{cell}" if text.lstrip().startswith(("=", "+", "-", "@")) else cell


def _tabulated(table: Table, style: str, escape: Callable[[str], str], plus_minus: str, bold: str) -> list[str]:
    """The caption, the body in one of tabulate's styles, and the legend."""
    from tabulate import tabulate  # slow to import

    columns = [*table.labels, *table.columns]
    header, *rows = zip(*(column.cells(escape, plus_minus, bold) for column in columns), strict=True)
    sides = ["left" if column.format is None else "right" for column in columns]
    body = tabulate(rows, header, style, disable_numparse=True, colalign=sides)
    return [escape(f"{table.title}. {table.caption}"), body, escape(table.legend)]


def as_markdown(*tables: Table) -> str:
    parts = (part for each in tables for part in _tabulated(each, "pipe", _markdown, "±", "**%s**") if part)
    return "\n\n".join(parts) + "\n"


def _markdown(text: str) -> str:
    """An underscore inside a word has no meaning, and is left readable."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(" ".join(text.split())))


def as_latex(*tables: Table) -> str:
    lines = [r"% Needs \usepackage{booktabs,graphicx}"]
    for each in tables:
        # tabulate's own style for booktabs would escape the cells again, and it misses some of `_LATEX`.
        caption, body, legend = _tabulated(each, "latex_raw", _latex, r"$\pm$", r"\textbf{%s}")
        for rule in (r"\toprule", r"\midrule", r"\bottomrule"):
            body = body.replace(r"\hline", rule, 1)
        lines += [
            r"\begin{table*}",
            rf"\caption{{{caption}}}",
            r"\smallskip\centering",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",  # only a wide table is scaled
            body + "}",
            *([rf"\par\smallskip{{\footnotesize {legend}}}"] if legend else []),
            r"\end{table*}",
        ]
    return "\n".join(lines) + "\n"


_LATEX = {
    **{special: f"\\{special}" for special in "&%$#_{}"},
    **{special: f"{{{special}}}" for special in "[*"},  # after a row's end, these would be its arguments
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


def _latex(text: str) -> str:
    escaped = printable(" ".join(text.split())).translate(str.maketrans(_LATEX))
    return re.sub(r"^-(?=\d)", "$-$", escaped)


WRITERS = {"markdown": as_markdown, "latex": as_latex}
