"""Where a command's output goes: results to standard output, and progress to standard error."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import progress
from rich.console import Console

from shiftplug._core.errors import printable
from shiftplug._core.files import write_atomically
from shiftplug._reports.tables import UNLIMITED, as_text
from shiftplug.cli._arguments import STDOUT

_LOG_SECONDS = 30  # between the lines that stand for the bar in a log


def console(json_file: Path | None = None) -> Console:
    """For tables. They give way to JSON on standard output, and are never folded when sent to a file."""
    made = Console(stderr=json_file == STDOUT, markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = UNLIMITED
    return made


def note(text: str) -> None:
    """A line on standard error, which may quote a user's names."""
    print(printable(text), file=sys.stderr)


def show(out: Console, *tables: Any) -> None:
    for table in tables:
        if out.is_terminal:
            out.print(table)
        else:
            out.print(as_text(table).replace("─", "-") if out.options.ascii_only else as_text(table))
        out.print()


@contextmanager
def progress_bar(description: str) -> Iterator[Callable[[int, int], None]]:
    """A bar with the time left. It appears at the first step, so that a refusal stays a single line."""
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=30),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("elapsed,"),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        console=Console(stderr=True, width=None if sys.stderr.isatty() else 160),
        speed_estimate_period=600,  # one step of a large condensation can outlast the default window
        redirect_stdout=False,
    )
    task = bar.add_task(printable(description))
    logged = bar.get_time()

    def advance(done: int, total: int) -> None:
        nonlocal logged
        bar.update(task, completed=done, total=total)
        bar.start()
        if not bar.console.is_terminal and bar.get_time() - logged > _LOG_SECONDS:
            logged = bar.get_time()
            bar.console.print(bar.get_renderable())

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()


def write_results(json_file: Path | None, **sections: Sequence[Mapping[str, Any]]) -> None:
    from shiftplug._reports.results import results_json

    if json_file == STDOUT:
        print(results_json(**sections), end="")
    elif json_file is not None:
        write_atomically(json_file, results_json(**sections).encode())
