"""`shiftplug report`"""

from pathlib import Path
from typing import Annotated

import typer

from shiftplug._core.errors import ShiftplugError
from shiftplug.cli import _arguments as arguments
from shiftplug.cli import _reports
from shiftplug.cli._overwriting import check_outputs


def report(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="What `--json` saved.")],
    *,
    json_file: arguments.Json = None,
    csv: _reports.Csv = None,
    markdown: _reports.Markdown = None,
    latex: _reports.Latex = None,
    plot: _reports.Plot = None,
    overwrite: arguments.Overwrite = False,
) -> None:
    """Join saved runs of `evaluate` or `score` in one table, in any format."""
    outputs = _reports.Outputs(json_file, csv, markdown, latex, plot)
    check_outputs(outputs.paths, files, overwrite=overwrite, results=json_file)

    from shiftplug._reports.results import read_results

    saved = [read_results(file) for file in files]
    reports, scores = [each for found, _ in saved for each in found], [each for _, found in saved for each in found]
    if plot is not None and reports and not any(each.batch_errors for each in reports):
        raise ShiftplugError("these results hold no errors for single batches, so there is nothing to plot")
    outputs.write(reports, scores)
