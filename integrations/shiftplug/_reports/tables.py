"""Results as terminal tables. Every cell is `Text`, so that a user's names are never read as markup."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from shiftplug._core.errors import printable
from shiftplug._reports.columns import columns_of
from shiftplug._reports.comparison import compare
from shiftplug._reports.grids import Grid, grids
from shiftplug._reports.ranking import Ranking
from shiftplug._reports.records import ReportFields, ScoreFields
from shiftplug._reports.score_groups import score_grid, text_columns

UNLIMITED = 10_000  # columns


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]], *, left: int = 1) -> Table:
    """A plain table. The columns after the first `left` hold numbers."""
    title = printable(title)
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    made.title, made.title_justify, made.min_width = Text(title, "bold"), "left", cell_len(title)
    for index, name in enumerate(header):
        made.add_column(Text(printable(name)), justify="left" if index < left else "right", overflow="fold")
    for row in rows:
        made.add_row(*(_cell(printable(str(cell))) for cell in row))
    return made


def _cell(text: str) -> Text | Padding:
    """Rich drops the spaces that end a right-aligned text."""
    spaces = len(text) - len(text.rstrip(" "))
    return Padding(Text(text[:-spaces]), (0, spaces, 0, 0)) if spaces else Text(text)


def error_tables(reports: Sequence[ReportFields], width: int = UNLIMITED) -> list[Table]:
    """A row for each method and a column for each domain, continued in further tables past `width`."""
    tables: list[Table] = []
    for comparison in compare(reports):
        own = columns_of(comparison)
        labels = ["method", *(row.label for row in comparison.rows)]
        figures = [_lined_up([column.name, *column.cells()]) for column in (*own.domains, *own.rest)]
        columns = [labels, ["mean", *own.mean.cells("+/-")], *figures]
        note = ", regenerated" if comparison.regenerated else ""
        tables += _folded(Grid(title := comparison.title + note, columns, 1), width)
        _add_caption(tables[-1], title, comparison.legend, comparison.caption, width)
        for grid in grids(comparison, each_domain=False):
            tables += _folded(replace(grid, title=grid.title + note), width)
    return tables


def ranking_tables(ranking: Ranking, width: int = UNLIMITED) -> list[Table]:
    grid = ranking.grid("+/-")
    methods, *figures = grid.columns
    tables = list(_folded(replace(grid, columns=[methods, *map(_lined_up, figures)]), width))
    _add_caption(tables[-1], ranking.title, ranking.legend, ranking.caption, width)
    if harms := [(name, harm.where) for name, harm in zip(ranking.methods, ranking.harms, strict=True) if harm.where]:
        tables.append(table("Where the worst harm is", ["method", "stream/domain"], harms, left=2))
    return tables


def _lined_up(column: Sequence[str]) -> list[str]:
    """Spaces stand in for a shorter deviation or mark, so that the digits of the means line up."""
    name, *cells = column
    tails = [len(cell.lstrip("+-0123456789.")) for cell in cells]
    return [name, *(cell + " " * (max(tails) - tail) for cell, tail in zip(cells, tails, strict=True))]


def _add_caption(made: Table, title: str, legend: str, caption: str, width: int) -> None:
    if text := "\n".join(filter(None, (legend, printable(caption)))):
        made.caption, made.caption_justify = Text(text, "dim"), "left"
        made.min_width = min(width, max(cell_len(title), cell_len(legend), 60))


def _folded(grid: Grid, width: int) -> Iterator[Table]:
    columns = [list(map(printable, column)) for column in grid.columns]
    blocks: list[list[list[str]]] = []
    for column in columns[grid.left :]:
        if not blocks or sum(max(map(cell_len, cells)) + 2 for cells in [*blocks[-1], column]) > width:
            blocks.append(columns[: grid.left])
        blocks[-1].append(column)
    for block in blocks:
        header, *rows = zip(*block, strict=True)
        yield table(grid.title if block is blocks[0] else "continued", header, rows, left=grid.left)


def score_table(scores: Sequence[ScoreFields]) -> Table:
    header, *rows = score_grid(scores, "+/-")
    return table("Test accuracy (%)", header, rows, left=text_columns(header))


def as_text(*tables: Table) -> str:
    text = io.StringIO()
    Console(file=text, width=UNLIMITED, color_system=None, force_jupyter=False).print(*tables)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
