"""`shiftplug host NAME`"""

from pathlib import Path
from typing import Annotated

import typer

from shiftplug._core.errors import ShiftplugError
from shiftplug._core.plugins.option_pairs import parse_options
from shiftplug._core.plugins.registry import registry
from shiftplug.cli import _arguments as arguments

hosts = typer.Typer(help="Run another tool's script with our methods in it.", rich_markup_mode=None)


@hosts.callback(invoke_without_command=True)
def host(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())


@hosts.command(short_help="Run test-time-adaptation's test_time.py.")
def tta(
    own: Annotated[list[str] | None, typer.Argument(metavar="-- ITS_ARGUMENTS", help="Those of test_time.py.")] = None,
    *,
    repo: Annotated[Path, typer.Option(metavar="DIR", help="A checkout of mariodoebler/test-time-adaptation.")],
    method: Annotated[str | None, typer.Option(metavar="NAME", help="One of ours [its MODEL.ADAPTATION].")] = None,
    option: arguments.Options = None,
) -> None:
    """Run test-time-adaptation's classification/test_time.py. Its arguments' paths start from that folder."""
    if method is None and option:
        raise ShiftplugError("-o needs --method")
    options = {} if method is None else parse_options(registry().select("method", method), option)

    from shiftplug.hosts.tta import launch

    launch(repo, own or [], method=method, **options)
