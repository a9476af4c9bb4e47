"""The paper's table as CSV, Markdown and LaTeX. A user's names stay text in each."""

import csv
import io
import re
from collections.abc import Callable, Sequence

from shiftplug.evaluation._columns import columns_of
from shiftplug.evaluation._comparison import Comparison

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


def as_csv(comparisons: Sequence[Comparison]) -> str:
    """One table for all, to four decimals. With several seeds, each error has a column for its deviation."""
    records: list[dict[tuple[int, str], str]] = []  # by a column's rank, so that a domain may be called "mean"
    for comparison in comparisons:
        columns = columns_of(comparison)
        ranked = [*((1, c) for c in columns.domains), (2, columns.mean), *((3, c) for c in columns.rest)]
        for index, row in enumerate(comparison.rows):
            record = {(0, "method"): _no_formula(row.label), (5, "setting"): _no_formula(comparison.caption)}
            for rank, column in ranked:
                if (mean := column.means[index]) is not None:
                    record[rank, column.name] = f"{round(mean, 4):z.10g}"
                if rank < 3 and (deviation := column.deviations[index]) is not None:
                    record[4, f"{column.name} sd"] = f"{round(deviation, 4):.10g}"
            records.append(record)
    header = sorted(dict.fromkeys(key for record in records for key in record), key=lambda key: key[0])
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_no_formula(name) for _, name in header)
    writer.writerows([record.get(key, "") for key in header] for record in records)
    return text.getvalue()


def _no_formula(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _grid(comparison: Comparison, escape: Callable[[str], str], plus_minus: str) -> list[tuple[str, ...]]:
    """The header, then the rows."""
    columns = columns_of(comparison)
    cells = [["method", *(escape(row.label) for row in comparison.rows)]]
    for column in (*columns.domains, columns.mean, *columns.rest):
        cells.append([escape(column.name), *column.cells(plus_minus if column is columns.mean else None)])
    return list(zip(*cells, strict=True))


def as_markdown(comparisons: Sequence[Comparison]) -> str:
    blocks = []
    for comparison in comparisons:
        header, *rows = _grid(comparison, _markdown, "±")
        rule = ("---", *["---:"] * (len(header) - 1))
        lines = (f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))
        blocks.append(f"Online error (%). {_markdown(comparison.caption)}\n\n{''.join(lines)}")
    return "\n".join(blocks)


def _markdown(text: str) -> str:
    """An underscore inside a word has no meaning, and is left readable."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def as_latex(comparisons: Sequence[Comparison]) -> str:
    lines = [r"% Needs \usepackage{booktabs,graphicx}"]
    for comparison in comparisons:
        header, *rows = (" & ".join(row) + r" \\" for row in _grid(comparison, _latex, r"$\pm$"))
        columns = columns_of(comparison)
        lines += [
            r"\begin{table*}",
            rf"\caption{{Online error (\%). {_latex(comparison.caption)}}}",
            r"\resizebox{\linewidth}{!}{%",
            rf"\begin{{tabular}}{{l{'r' * (len(columns.domains) + 1 + len(columns.rest))}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}}",
            r"\end{table*}",
        ]
    return "\n".join(lines) + "\n"


def _latex(text: str) -> str:
    return "".join(_LATEX.get(letter, letter) for letter in " ".join(text.split()))
