"""`shiftplug condense`"""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import shiftplug
from shiftplug._condensation.sets.paths import checkpoint_path, contact_sheet_path
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.limits import check_ipc
from shiftplug._core.plugins.option_pairs import parse_options
from shiftplug._core.plugins.registry import registry
from shiftplug._reports.tables import table
from shiftplug.cli import _arguments as arguments
from shiftplug.cli import _data
from shiftplug.cli._output import console, note, progress_bar, show, write_results
from shiftplug.cli._overwriting import check_outputs
from shiftplug.cli._reports import check_picture

if TYPE_CHECKING:
    from shiftplug._condensation.command import ProviderAdvice


def condense(
    *,
    provider: Annotated[str, typer.Option(metavar="NAME", help="How to make the set.")] = "dc-fast",
    data: arguments.Data,
    root: arguments.Root = None,
    holdout: _data.Holdout = None,
    layout: _data.Layout = None,
    labels: _data.Labels = None,
    file_column: _data.FileColumn = None,
    label_column: _data.LabelColumn = None,
    pixel_range: _data.PixelRange = None,
    size: arguments.Size = None,
    ipc: Annotated[int, typer.Option(min=1, metavar="N", help="Images for each class.")],
    keep_small_classes: Annotated[
        bool, typer.Option("--keep-small-classes", help="A class with fewer than --ipc images keeps them all.")
    ] = False,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The safetensors file; a .png goes beside it.")],
    option: arguments.Options = None,
    seed: arguments.Seed = 0,
    device: arguments.Device = None,
    json_file: arguments.Json = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Plot the loss: .png, .pdf or .svg.")] = None,
    overwrite: arguments.Overwrite = False,
) -> None:
    """Turn a training set into a few images a class. The same command resumes an interrupted run."""
    options = parse_options(registry().select("provider", provider), option)
    check_ipc(ipc)
    sides = arguments.numbers("--size", size, int)
    reading = _data.read_options(holdout, layout, labels, file_column, label_column, pixel_range)
    if out == arguments.STDOUT or not out.name:
        raise ShiftplugError(f"--out takes the name of a file, not {str(out)!r}")
    check_picture(plot)
    read, beside = [data, labels, *(option or ())], [contact_sheet_path(out), checkpoint_path(out)]
    check_outputs([out, json_file, plot], read, overwrite=overwrite, results=json_file, side_files=beside)

    from shiftplug._condensation.command import condense_to_file

    train = shiftplug.load_data(data, split="train", root=root, size=sides, **reading)
    saved = condense_to_file(
        provider,
        train,
        out,
        ipc=ipc,
        keep_small_classes=keep_small_classes,
        options=options,
        seed=seed,
        device=device,
        plot=plot,
        bar=progress_bar,
        announce=lambda: _data.show_sets(data, {"train": train}),
        advise=lambda advice: _show_advice(advice, data, ipc),
    )
    if saved is None:
        return

    name = f"{provider} packed" if saved["packed"] else provider
    row = [name, out, saved["sheet"], saved["classes"], saved["images"], " x ".join(map(str, saved["shape"]))]
    header = ["provider", "file", "contact sheet", "classes", "images", "shape", "seconds"]
    show(console(json_file), table("Condensed set", header, [[*row, f"{saved['provenance']['seconds']:.1f}"]], left=3))
    write_results(json_file, condense=[saved])


def _show_advice(advice: "ProviderAdvice", data: str, ipc: int) -> None:
    rows = [
        ("Probe or fine-tune a pretrained network", advice.for_pretrained),
        ("Train a small ConvNet from scratch", advice.for_scratch),
    ]
    _data.show_summary("These look like photographs. Choose the provider by what you will do with the set:", rows)
    note(advice.on_this_run)
    note(f"To measure which is best on your data: shiftplug compare --data {shlex.quote(data)} --ipc {ipc}")
