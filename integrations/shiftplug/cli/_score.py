"""`shiftplug score`"""

from pathlib import Path
from typing import Annotated

import typer

import shiftplug
from shiftplug._condensation.paths import labels_path
from shiftplug._condensation.plugin import FULL_DATA_EPOCHS
from shiftplug._core.errors import ShiftplugError
from shiftplug.cli import _arguments as arguments
from shiftplug.cli import _reports
from shiftplug.cli._output import note, progress_bar


def score(
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="[FILE...]", help="Saved or exported sets, or other tools' .pt.")
    ] = None,
    *,
    data: arguments.Data,
    root: arguments.Root = None,
    whole: Annotated[bool, typer.Option("--whole", help="Also train on the whole training split.")] = False,
    whole_epochs: Annotated[
        int | None, typer.Option(min=1, metavar="N", help=f"Its epochs [{FULL_DATA_EPOCHS}].")
    ] = None,
    size: arguments.Size = None,
    mean: arguments.SetMean = None,
    std: arguments.SetStd = None,
    arch: Annotated[
        str,
        typer.Option(metavar="NAMES", help="convnet, mlp, lenet, alexnet, vgg11, resnet18, timm:NAME, FILE.py:NAME"),
    ] = "convnet",
    networks: Annotated[int, typer.Option(min=1, metavar="N", help="Networks to train of each, on each set.")] = 1,
    augment: Annotated[
        str | None, typer.Option(metavar="NAME", help="none, crop-scale-rotate, dsa or dsa-no-flip [as the papers].")
    ] = None,
    epochs: Annotated[int | None, typer.Option(min=1, metavar="N", help="[300; 1000 with augmentation]")] = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Test images to use.")] = None,
    seed: arguments.Seed = 0,
    device: arguments.Device = None,
    json_file: arguments.Json = None,
    csv: _reports.Csv = None,
    markdown: _reports.Markdown = None,
    latex: _reports.Latex = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Plot accuracy against ipc: .png, .pdf or .svg.")
    ] = None,
) -> None:
    """Train fresh networks on condensed sets, and test them on real images."""
    files, whole = list(dict.fromkeys(files or [])), whole or whole_epochs is not None
    if not (files or whole):
        raise ShiftplugError("score takes one FILE or more, or --whole")
    outputs = _reports.Outputs(json_file, csv, markdown, latex, plot)
    arguments.check_outputs(outputs.paths, inputs=[*files, *map(labels_path, files), data])

    from shiftplug._condensation.networks.architectures import check_arch
    from shiftplug._condensation.scoring.job import run_all, sets_in
    from shiftplug._condensation.scoring.score import plan
    from shiftplug._reports.run_cache import RunCache

    names, sides = arguments.names("--arch", arch), arguments.numbers("--size", size, int)
    for name in names:
        check_arch(name)
    moments = arguments.numbers("--mean", mean, float), arguments.numbers("--std", std, float)
    sets: list[tuple[object, int | None]] = [(small, epochs) for small in sets_in(files, *moments, data)]
    test = shiftplug.load_data(data, split="test", root=root, size=sides)
    if whole:
        train = shiftplug.load_data(data, split="train", root=root, size=sides)
        sets.append((train, whole_epochs or (None if files else epochs)))
    runs = plan(sets, test, names, networks, augment, limit, seed, device)

    scores, finished = [], RunCache()
    for name, result, cached in run_all(runs, finished, progress_bar):
        if cached:
            note(f"{name}: kept from a command that stopped")
        scores.append(result)
        outputs.keep(scores=scores)
    outputs.write(scores=scores)
    finished.close()
