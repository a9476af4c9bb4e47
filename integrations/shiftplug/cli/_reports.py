"""The flags that say where reports go, and the writing of those files. Three commands share them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import write_atomically
from shiftplug._reports.comparison import compare
from shiftplug._reports.exports import as_csv, as_latex, as_markdown
from shiftplug._reports.tables import error_tables, score_table
from shiftplug._reports.versus_source import with_versus_source
from shiftplug.cli._arguments import STDOUT
from shiftplug.cli._output import console, show, write_results

if TYPE_CHECKING:
    from shiftplug import Report, Score

Csv = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the table as CSV.")]
Markdown = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the table as Markdown.")]
Latex = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the table as LaTeX.")]
Plot = Annotated[Path | None, typer.Option(metavar="FILE", help="Plot the results: .png, .pdf or .svg.")]


def check_picture(path: Path | None) -> None:
    if path is not None and path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ShiftplugError(f"a plot's name must end in .png, .pdf or .svg, not {str(path)!r}")


@dataclass(frozen=True)
class Outputs:
    json: Path | None
    csv: Path | None
    markdown: Path | None
    latex: Path | None
    plot: Path | None

    def __post_init__(self) -> None:
        check_picture(self.plot)
        if self.paths.count(STDOUT) > 1:
            raise ShiftplugError("only one format can go to standard output")

    @property
    def paths(self) -> list[Path | None]:
        return list(vars(self).values())

    def keep(self, reports: Sequence["Report"] = (), scores: Sequence["Score"] = ()) -> None:
        """Save the runs so far, so that a later failure does not lose them."""
        if self.json != STDOUT:
            self._write_json(reports, scores)

    def _write_json(self, reports: Sequence["Report"], scores: Sequence["Score"]) -> None:
        sections = {"evaluate": list(map(asdict, with_versus_source(reports))), "score": list(map(asdict, scores))}
        write_results(self.json, **{name: items for name, items in sections.items() if items})

    def write(self, reports: Sequence["Report"] = (), scores: Sequence["Score"] = ()) -> None:
        """The plot is of the reports, if there are any."""
        out, comparisons = console(STDOUT if STDOUT in self.paths else None), compare(reports)
        show(out, *error_tables(reports, out.width), *([score_table(scores)] if scores else []))
        self._write_json(reports, scores)
        for path, written in ((self.csv, as_csv), (self.markdown, as_markdown), (self.latex, as_latex)):
            if path == STDOUT:
                print(written(comparisons, scores), end="")
            elif path is not None:
                write_atomically(path, written(comparisons, scores).encode(errors="backslashreplace"))
        if self.plot is not None and reports:
            from shiftplug._reports.plots.error_plots import save_error_plot

            save_error_plot(comparisons, self.plot)
        elif self.plot is not None:
            from shiftplug._reports.plots.score_plots import save_accuracy_plot

            save_accuracy_plot(scores, self.plot)
