"""The papers' tables as CSV, Markdown and LaTeX. A user's names stay text in each."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from shiftplug._core.errors import printable
from shiftplug._reports.columns import Columns, class_columns, clean_columns, columns_of, mean_of, metric_columns
from shiftplug._reports.comparison import Comparison
from shiftplug._reports.grids import grids
from shiftplug._reports.ranking import Ranking
from shiftplug._reports.records import ScoreFields
from shiftplug._reports.score_groups import score_grid, text_columns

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

_Table = tuple[str, Sequence[Sequence[str]], int, str]  # its caption, its cells, its columns of text, and any legend


def as_csv(comparisons: Sequence[Comparison], scores: Sequence[ScoreFields] = ()) -> str:
    """To four decimals: one table for all the errors, and one for the scores."""
    tables = [_error_records(comparisons)] if comparisons else []
    tables += [[list(map(no_formula, row)) for row in score_grid(scores, None)]] if scores else []
    return _csv([row for grid in tables for row in (*grid, [])][:-1])


def ranking_csv(ranking: Ranking) -> str:
    def cell(value: str | float | None) -> str:
        return no_formula(value) if isinstance(value, str) else "" if value is None else f"{round(value, 4):z.10g}"

    records = [record | {"setting": ranking.caption} for record in ranking.records()]
    return _csv([list(records[0]), *(list(map(cell, record.values())) for record in records)])


def _csv(rows: Iterable[Sequence[str]]) -> str:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def _error_records(comparisons: Sequence[Comparison]) -> list[list[str]]:
    """With several seeds, each error has a column for its deviation. Marks have their own columns too."""
    records: list[dict[tuple[int, str], str]] = []  # by a column's rank, so that a domain may be called "mean"
    named = any(comparison.metrics for comparison in comparisons)
    for comparison in comparisons:
        for number, (metric, of_class, columns) in enumerate(_measures(comparison)):
            ranked = [*((1, c) for c in columns.domains), (2, columns.mean), *((3, c) for c in columns.rest)]
            for index, row in enumerate(comparison.rows):
                record = {(0, "method"): no_formula(row.label), (5, "setting"): no_formula(comparison.caption)}
                if named:
                    record |= {(0, "metric"): no_formula(metric), (0, "class"): no_formula(of_class)}
                for rank, column in ranked:
                    if (mean := column.means[index]) is not None:
                        record[rank, column.name] = f"{round(mean, 4):z.10g}"
                    if rank < 3 and (deviation := column.deviations[index]) is not None:
                        record[4, f"{column.name} sd"] = f"{round(deviation, 4):.10g}"
                if number == 0:
                    record |= {(6, f"{name} vs source"): mark for name, mark in row.marks.items()}
                    if any(row.marks.values()):
                        record[7, "legend"] = comparison.legend
                records.append(record)
    header = sorted(dict.fromkeys(key for record in records for key in record), key=lambda key: key[0])
    return [[no_formula(name) for _, name in header], *([record.get(key, "") for key in header] for record in records)]


def _measures(comparison: Comparison) -> Iterator[tuple[str, str, Columns]]:
    """Each metric's name, any class that it is of, and its columns. The main one is first."""
    main, *others = comparison.metrics or ["error"]
    own, clean = columns_of(comparison), clean_columns(comparison)
    clean = [each.named(f"clean after {each.name}" if index else "clean before") for index, each in enumerate(clean)]
    yield main, "", Columns(own.domains, own.mean, [*own.rest, *clean])
    for metric in others:
        mean, *domains = metric_columns(comparison, metric)
        yield metric, "", Columns(domains, mean, [])
    for metric in comparison.rows[0].reports[0].class_metrics:
        for name, domains in class_columns(comparison, metric).items():
            yield metric, name, Columns(domains, mean_of("mean", domains), [])


def no_formula(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    cell = re.sub(r"[^\n\t]+", lambda part: printable(part[0]), text)  # CSV can hold those two as they are
    return f"'{cell}" if text.lstrip().startswith(("=", "+", "-", "@")) else cell


def _grid(comparison: Comparison, escape: Callable[[str], str], plus_minus: str) -> list[tuple[str, ...]]:
    """The header, then the rows."""
    columns = columns_of(comparison)
    cells = [["method", *(escape(row.label) for row in comparison.rows)]]
    for column in (*columns.domains, columns.mean, *columns.rest):
        cells.append([escape(column.name), *column.cells(plus_minus if column is columns.mean else None)])
    return list(zip(*cells, strict=True))


def _tables(
    comparisons: Sequence[Comparison], scores: Sequence[ScoreFields], escape: Callable[[str], str], plus_minus: str
) -> Iterator[_Table]:
    for comparison in comparisons:
        caption = escape(f"{comparison.title}. {comparison.caption}")
        yield caption, _grid(comparison, escape, plus_minus), 1, escape(comparison.legend)
        for grid in grids(comparison, each_domain=True):
            texts = [list(map(escape, column)) for column in grid.columns]
            yield escape(f"{grid.title}. {comparison.caption}"), list(zip(*texts, strict=True)), grid.left, ""
    if scores:
        cells = score_grid(scores, plus_minus)
        left = text_columns(cells[0])
        yield escape("Test accuracy (%)."), [[*map(escape, row[:left]), *row[left:]] for row in cells], left, ""


def _ranking_table(ranking: Ranking, escape: Callable[[str], str], plus_minus: str) -> _Table:
    header, *rows = zip(*ranking.grid(plus_minus).columns, strict=True)
    cells = [list(map(escape, header)), *([escape(method), *figures] for method, *figures in rows)]
    return escape(f"{ranking.title}. {ranking.caption}"), cells, 1, escape(ranking.legend)


def as_markdown(comparisons: Sequence[Comparison], scores: Sequence[ScoreFields] = ()) -> str:
    return _markdown_tables(_tables(comparisons, scores, _markdown, "±"))


def ranking_markdown(ranking: Ranking) -> str:
    return _markdown_tables([_ranking_table(ranking, _markdown, "±")])


def _markdown_tables(tables: Iterable[_Table]) -> str:
    blocks = []
    for caption, (header, *rows), left, legend in tables:
        rule = ["---"] * left + ["---:"] * (len(header) - left)
        lines = (f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))
        blocks.append(f"{caption}\n\n{''.join(lines)}" + (f"\n{legend}\n" if legend else ""))
    return "\n".join(blocks)


def _markdown(text: str) -> str:
    """An underscore inside a word has no meaning, and is left readable."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(" ".join(text.split())))


def as_latex(comparisons: Sequence[Comparison], scores: Sequence[ScoreFields] = ()) -> str:
    return _latex_tables(_tables(comparisons, scores, _latex, r"$\pm$"))


def ranking_latex(ranking: Ranking) -> str:
    return _latex_tables([_ranking_table(ranking, _latex, r"$\pm$")])


def _latex_tables(tables: Iterable[_Table]) -> str:
    lines = [r"% Needs \usepackage{booktabs,graphicx}"]
    for caption, grid, left, legend in tables:
        signed = ([*row[:left], *(re.sub(r"^-(?=\d)", "$-$", cell) for cell in row[left:])] for row in grid)
        header, *rows = (" & ".join(row) + r" \\" for row in signed)
        lines += [
            r"\begin{table*}",
            rf"\caption{{{caption}}}",
            r"\smallskip\centering",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",  # only a wide table is scaled
            rf"\begin{{tabular}}{{{'l' * left}{'r' * (len(grid[0]) - left)}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}}",
            *([rf"\par\smallskip{{\footnotesize {legend}}}"] if legend else []),
            r"\end{table*}",
        ]
    return "\n".join(lines) + "\n"


def _latex(text: str) -> str:
    return "".join(_LATEX.get(letter, letter) for letter in printable(" ".join(text.split())))
