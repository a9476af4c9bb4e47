"""`shiftplug export`"""

from pathlib import Path
from typing import Annotated

import typer

import shiftplug
from shiftplug._errors import ShiftplugError
from shiftplug.cli import _arguments as arguments
from shiftplug.cli._output import console, show
from shiftplug.evaluation._tables import table


def export(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A condensed set, in any format that `score` reads.")],
    *,
    format: Annotated[str, typer.Option(metavar="NAME", help="imagefolder, npz or dc.")],
    out: Annotated[Path | None, typer.Option(metavar="PATH", help="The folder or file to write [beside FILE].")] = None,
    index: Annotated[int | None, typer.Option(min=0, metavar="N", help="Which set, if FILE has several [0].")] = None,
    mean: arguments.SetMean = None,
    std: arguments.SetStd = None,
) -> None:
    """Write a condensed set for other tools: as image files, as arrays, or as the DC authors' results."""
    if out == arguments.STDOUT:
        raise ShiftplugError("--out takes the name of a folder or a file, not '-'")
    moments = {"mean": arguments.numbers("--mean", mean, float), "std": arguments.numbers("--std", std, float)}

    from shiftplug.data._dc_file import usual_name
    from shiftplug.data._folder_export import clipped_share

    small = shiftplug.CondensedSet.load(file, index=index, **moments)
    if out is None:
        name = {"dc": usual_name(small), "npz": f"{file.stem}.npz"}.get(format, f"{file.stem}-images")
        if (out := file.with_name(name)).is_file():  # it may be the very data that the set was made from
            raise ShiftplugError(f"{out} exists; name it with --out to replace it, or choose another name")
    if format != "imagefolder":
        arguments.check_outputs([out], inputs=[file])
    small.export(out, format)

    clipped = clipped_share(small.images) if format == "imagefolder" else 0
    row = [format, out, len(small.labels.unique()), len(small), f"{clipped:.2%}"]
    show(console(), table("Exported set", ["format", "path", "classes", "images", "pixels clipped"], [row], left=2))
