"""`shiftplug export`"""

from pathlib import Path
from typing import Annotated

import typer

import shiftplug
from shiftplug._condensation.sets.paths import labels_path
from shiftplug._core.errors import ShiftplugError
from shiftplug._reports.tables import table
from shiftplug.cli import _arguments as arguments
from shiftplug.cli._output import console, show
from shiftplug.cli._overwriting import check_outputs, claim


def export(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A condensed set, in any format that `score` reads.")],
    *,
    format: Annotated[str, typer.Option(metavar="NAME", help="imagefolder, originals, npz or dc.")],
    out: Annotated[Path | None, typer.Option(metavar="PATH", help="The folder or file to write [beside FILE].")] = None,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For originals: where the data is now, if it has moved.")
    ] = None,
    index: Annotated[int | None, typer.Option(min=0, metavar="N", help="Which set, if FILE has several.")] = None,
    mean: arguments.SetMean = None,
    std: arguments.SetStd = None,
    overwrite: arguments.Overwrite = False,
) -> None:
    """Write a condensed set for other tools: images, the files that it took, arrays, or the DC authors' results."""
    if out == arguments.STDOUT:
        raise ShiftplugError("--out takes the name of a folder or a file, not '-'")
    moments = {"mean": arguments.numbers("--mean", mean, float), "std": arguments.numbers("--std", std, float)}

    from shiftplug._condensation.sets.files import export_path
    from shiftplug._condensation.sets.folder_export import clipped_share

    small = shiftplug.CondensedSet.load(file, index=index, **moments)
    if out is None:
        out = export_path(small, file, format)
    if format in ("imagefolder", "originals"):
        claim(out)
    else:
        check_outputs([out], [file, labels_path(file), data], overwrite=overwrite)
    small.export(out, format, data=data)

    clipped = clipped_share(small.images) if format == "imagefolder" else 0
    row = [format, out, len(small.labels.unique()), len(small), f"{clipped:.2%}"]
    show(console(), table("Exported set", ["format", "path", "classes", "images", "pixels clipped"], [row], left=2))
