"""`shiftplug score`"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from shiftplug._condensation.scoring.pretrained.recipe import recipe_for, refuse_mixed_settings
from shiftplug._condensation.sets.paths import labels_path
from shiftplug._core.errors import ShiftplugError
from shiftplug.cli import _arguments as arguments
from shiftplug.cli import _backbone, _data, _model, _reports
from shiftplug.cli._output import note, progress_bar
from shiftplug.cli._overwriting import check_outputs


def score(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE...]", help="Saved or exported sets, or other tools' .pt."),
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
        int | None, typer.Option(min=1, metavar="N", help="Its epochs [2, or enough for 300 steps].")
    ] = None,
    size: Annotated[
        str | None, typer.Option(metavar="N|H,W", help="Resize and crop images to this size; or the backbone's size.")
    ] = None,
    mean: Annotated[
        str | None, typer.Option(metavar="R,G,B", help="What normalised another tool's .pt; or the backbone's mean.")
    ] = None,
    std: arguments.SetStd = None,
    backbone: Annotated[
        str | None, typer.Option(metavar="SPECS", help="Pretrained models to train, such as timm:resnet18.a1_in1k.")
    ] = None,
    training: _backbone.Training = None,
    steps: _backbone.Steps = None,
    checkpoint: _backbone.Checkpoint = None,
    arch: Annotated[
        str,
        typer.Option(metavar="NAMES", help="convnet, mlp, lenet, alexnet, vgg11, resnet18, timm:NAME, FILE.py:NAME"),
    ] = "convnet",
    networks: Annotated[int, typer.Option(min=1, metavar="N", help="Networks to train of each, on each set.")] = 1,
    augment: Annotated[
        str | None, typer.Option(metavar="NAME", help="none, crop-scale-rotate, dsa[-no-flip], cutmix[-no-flip].")
    ] = None,
    epochs: Annotated[int | None, typer.Option(min=1, metavar="N", help="[the set's; or 300, 1000 augmented]")] = None,
    protocol: Annotated[
        str, typer.Option(metavar="NAME", help="set, to train as each set asks; or paper, to leave out its own recipe.")
    ] = "set",
    random: Annotated[
        bool, typer.Option("--random", help="Also train on random images treated the same way, and show the gain.")
    ] = False,
    amp: Annotated[bool, typer.Option("--amp", help="Train in bfloat16, on hardware that has it.")] = False,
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
    overwrite: arguments.Overwrite = False,
) -> None:
    """Train fresh networks or pretrained models on condensed sets, and test them on real images."""
    files, whole = list(dict.fromkeys(files or [])), whole or whole_epochs is not None
    if not (files or whole):
        raise ShiftplugError("score takes one FILE or more, or --whole")
    from_scratch = {"--arch": None if arch == "convnet" else arch, "--augment": augment, "--epochs": epochs}
    from_scratch |= {"--protocol": None if protocol == "set" else protocol}
    from_scratch |= {"--random": random or None, "--amp": amp or None}
    for_backbone = {"--training": training, "--steps": steps, "--checkpoint": checkpoint}
    refuse_mixed_settings(backbone is not None, for_backbone, from_scratch | {"--whole-epochs": whole_epochs})
    recipe = None if backbone is None else recipe_for(training, steps, networks)
    reading = _data.read_options(holdout, layout, labels, file_column, label_column, pixel_range)
    outputs = _reports.Outputs(json_file, csv, markdown, latex, plot)
    inputs = [*files, *(labels_path(file) for file in files if file.name), data, labels]
    check_outputs(outputs.paths, [*inputs, arch, backbone, checkpoint], overwrite=overwrite, results=json_file)

    from shiftplug._condensation.networks.architectures import check_arch
    from shiftplug._condensation.scoring.job import real_images, run_all, sets_in
    from shiftplug._condensation.scoring.pretrained.runs import backbones_on, plan_on_backbones
    from shiftplug._condensation.scoring.runs import plan
    from shiftplug._reports.run_cache import RunCache

    names, given = arguments.names("--arch", arch), _model.preprocessing(mean, std, size)
    for name in names:
        check_arch(name)
    of_data = dict.fromkeys(given) if recipe else given  # those three flags describe the backbone, if there is one
    small = list(sets_in(files, of_data["mean"], of_data["std"], data))
    real = real_images(small, data, reading, {"root": root, "size": of_data["size"]}, train=whole or random)
    sets: list[tuple[object, int | None]] = [(each, epochs) for each in small]
    if whole:
        sets.append((real["train"], whole_epochs or (None if files else epochs)))
    if recipe is None:
        how: dict[str, Any] = {"protocol": protocol, "random_from": real["train"] if random else None, "amp": amp}
        runs: Sequence[Any] = plan(sets, real["test"], names, networks, augment, limit, seed, device, **how)
    else:
        backbones = backbones_on(device, backbone, given | {"checkpoint": checkpoint})
        runs = plan_on_backbones([each for each, _ in sets], real["test"], backbones, recipe, limit, seed)
    _data.show_sets(data, real)

    scores, finished = [], RunCache()
    for name, result, cached in run_all(runs, finished, progress_bar):
        if cached:
            note(f"{name}: kept from a command that stopped")
        scores.append(result)
        outputs.keep(scores=scores)
    outputs.write(scores=scores)
    finished.close()
