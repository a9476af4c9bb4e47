"""`shiftplug condense`"""

import warnings
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import shiftplug
from shiftplug._errors import ShiftplugError
from shiftplug._limits import check_ipc
from shiftplug._pairs import parse_options
from shiftplug._registry import registry
from shiftplug.cli import _arguments as arguments
from shiftplug.cli._output import console, progress_bar, show, write_results
from shiftplug.cli._reports import check_picture
from shiftplug.evaluation._tables import table

if TYPE_CHECKING:
    from shiftplug import CondensedSet

_LARGE = 128  # pixels a side


def condense(
    *,
    provider: Annotated[str, typer.Option(metavar="NAME", help="How to make the set.")] = "dc-fast",
    data: arguments.Data,
    root: arguments.Root = None,
    size: arguments.Size = None,
    ipc: Annotated[int, typer.Option(min=1, metavar="N", help="Images for each class.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The safetensors file; a .png goes beside it.")],
    option: arguments.Options = None,
    seed: arguments.Seed = 0,
    device: arguments.Device = None,
    json_file: arguments.Json = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Plot the loss: .png, .pdf or .svg.")] = None,
) -> None:
    """Turn a training set into a few images a class. The same command resumes an interrupted run."""
    options = parse_options(registry().select("provider", provider), option)
    check_ipc(ipc)
    sides = arguments.numbers("--size", size, int)
    if out == arguments.STDOUT or not out.name:
        raise ShiftplugError(f"--out takes the name of a file, not {str(out)!r}")
    unfinished = out.with_name(f"{out.name}.checkpoint")
    check_picture(plot)
    arguments.check_outputs([out, _sheet(out), unfinished, json_file, plot], inputs=[data])

    from shiftplug._provider import providing

    train = shiftplug.load_data(data, split="train", root=root, size=sides)
    _, height, width = train.training_shape()
    if sides is None and max(height, width) > _LARGE:
        warnings.warn(
            f"the images are {height} x {width}, and the time grows with the pixels; see --size", stacklevel=1
        )
    with shiftplug.sharded() as rank, ExitStack() as until_saved:
        with progress_bar("Condensing") as progress:
            call = providing(provider, train, options, ipc, seed, device, None if rank else progress, unfinished)
            small = until_saved.enter_context(call)
        if rank:
            return
        saved = save(small, out)
    if plot is not None:
        _plot_loss(small, plot)

    name = f"{provider} packed" if small.packed else provider
    row = [name, out, saved["sheet"], saved["classes"], saved["images"], " x ".join(map(str, saved["shape"]))]
    header = ["provider", "file", "contact sheet", "classes", "images", "shape", "seconds"]
    show(console(json_file), table("Condensed set", header, [[*row, f"{small.provenance['seconds']:.1f}"]], left=3))
    write_results(json_file, condense=[saved])


def _plot_loss(small: "CondensedSet", path: Path) -> None:
    from shiftplug.evaluation._score_plots import save_loss_plot

    if small.provenance.get("loss"):
        save_loss_plot(small, path)
    else:
        warnings.warn(f"{small.provenance['provider']} recorded no loss, so {path} is not written", stacklevel=1)


def _sheet(out: Path) -> Path:
    return out.with_suffix(".png")


def save(small: "CondensedSet", out: Path) -> dict[str, Any]:
    """Write the set and its contact sheet, and return their entry for a results file."""
    from shiftplug.evaluation._pictures import save_contact_sheet

    small.save(out)
    save_contact_sheet(small, _sheet(out))
    return {
        "file": str(out),
        "sheet": str(_sheet(out)),
        "classes": len(small.labels.unique()),
        "images": len(small),
        "packed": small.packed,
        "shape": list(small.images.shape[1:]),
        "provenance": small.provenance,
    }
