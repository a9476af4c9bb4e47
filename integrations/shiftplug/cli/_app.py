"""The command's entry point. Commands import torch only when they run, so that `plugins` and `--help` are quick."""

import io
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated

import typer

from shiftplug._core.errors import ShiftplugError, memory_failure, one_line, printable
from shiftplug.cli import (
    _benchmark,
    _check,
    _compare,
    _condense,
    _demo,
    _evaluate,
    _export,
    _freeze,
    _host,
    _inspect,
    _plugins,
    _predict,
    _report,
    _score,
)
from shiftplug.cli._overwriting import holding_outputs

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    _demo.demo,
    _plugins.plugins,
    _inspect.inspect,
    _evaluate.evaluate,
    _benchmark.benchmark,
    _predict.predict,
    _freeze.freeze,
    _report.report,
    _condense.condense,
    _score.score,
    _compare.compare,
    _export.export,
    _check.check,
):
    app.command(short_help=str(command.__doc__).partition(". ")[0].partition("\n")[0].rstrip("."))(command)
app.add_typer(_host.hosts, name="host")


@app.callback(invoke_without_command=True)
def shiftplug(
    context: typer.Context, show_version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False
) -> None:
    """Adapt a classifier to drifting images, or condense a data set."""
    if context.invoked_subcommand is None:
        typer.echo(version("shiftplug") if show_version else context.get_help())


def _say(kind: str, message: object) -> None:
    print(f"{kind}: {printable(str(message).strip())}", file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status. Bad input is one line on standard error."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # a code page, or ASCII, lacks most letters
            stream.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings(), holding_outputs():
        warnings.showwarning = lambda message, *_, **__: _say("warning", message)
        try:
            return app(arguments, prog_name="shiftplug", standalone_mode=False) or 0
        except typer.TyperException as error:
            _say("error", " ".join(error.format_message().splitlines()))
            return error.exit_code
        except (ShiftplugError, OSError) as error:
            _say("error", error)
            return 1
        except (MemoryError, RuntimeError) as error:
            if (failure := memory_failure(error)) is None:
                raise
            _say("error", f"ran out of memory; use fewer or smaller images, or another --device ({one_line(failure)})")
            return 1
