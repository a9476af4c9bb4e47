"""`shiftplug score`"""

from pathlib import Path
from typing import Annotated

import typer

import shiftplug
from shiftplug._condensation.paths import labels_path
from shiftplug._condensation.plugin import FULL_DATA_EPOCHS
from shiftplug._core.errors import ShiftplugError
from shiftplug.cli import _arguments as arguments
from shiftplug.cli import _data, _reports
from shiftplug.cli._output import note, progress_bar


def score(
    files: Annotated[
        list[Path] | None, typer.Argument(metavar="[FILE...]", help="Saved or exported sets, or other tools' .pt.")
    ] = None,
    *,
    data: arguments.Data,
    root: arguments.Root = None,
    holdout: _data.Holdout = None,
    layout: _data.Layout = None,
    labels: _data.Labels = None,
    file_column: _data.FileColumn = None,
    label_column: _data.LabelColumn = None,
    pixel_range: _data.PixelRange = None,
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
    reading = _data.read_options(holdout, layout, labels, file_column, label_column, pixel_range)
    outputs = _reports.Outputs(json_file, csv, markdown, latex, plot)
    arguments.check_outputs(outputs.paths, inputs=[*files, *map(labels_path, files), data, labels])

    from shiftplug._condensation.networks.architectures import check_arch
    from shiftplug._condensation.scoring.job import holdout_of, run_all, sets_in
    from shiftplug._condensation.scoring.score import plan
    from shiftplug._reports.run_cache import RunCache

    names, sides = arguments.names("--arch", arch), arguments.numbers("--size", size, int)
    for name in names:
        check_arch(name)
    moments = arguments.numbers("--mean", mean, float), arguments.numbers("--std", std, float)
    small = list(sets_in(files, *moments, data))
    reading["holdout"] = holdout_of(small, data, reading) if holdout is None else holdout
    real = {
        split: shiftplug.load_data(data, split=split, root=root, size=sides, **reading)
        for split in ("test", "train")[: 1 + whole]
    }
    sets: list[tuple[object, int | None]] = [(each, epochs) for each in small]
    if whole:
        sets.append((real["train"], whole_epochs or (None if files else epochs)))
    runs = plan(sets, real["test"], names, networks, augment, limit, seed, device)
    _data.show_sets(data, real)

    scores, finished = [], RunCache()
    for name, result, cached in run_all(runs, finished, progress_bar):
        if cached:
            note(f"{name}: kept from a command that stopped")
        scores.append(result)
        outputs.keep(scores=scores)
    outputs.write(scores=scores)
    finished.close()
