"""`shiftplug compare`"""

from pathlib import Path
from typing import Annotated

import typer

from shiftplug._condensation.comparison.providers import DEFAULT_BACKBONE, provider_to_compare
from shiftplug._condensation.scoring.pretrained.recipe import recipe_for
from shiftplug._core.errors import printable
from shiftplug._core.plugins.option_pairs import parse_options
from shiftplug._reports.own_files import check_outside_data
from shiftplug.cli import _arguments as arguments
from shiftplug.cli import _backbone, _data, _model
from shiftplug.cli._output import console, note, progress_bar, show, write_results
from shiftplug.cli._overwriting import check_outputs
from shiftplug.cli._reports import Plot, check_picture


def compare(
    *,
    data: arguments.Data,
    ipc: Annotated[str, typer.Option(metavar="N,...", help="Images for each class.")] = "1,10",
    provider: Annotated[
        str | None, typer.Option(metavar="NAME", help="Makes the condensed set [the one that is for a backbone].")
    ] = None,
    option: arguments.Options = None,
    backbone: Annotated[
        str, typer.Option(metavar="SPECS", help="The pretrained models that the sets are made for.")
    ] = DEFAULT_BACKBONE,
    checkpoint: _backbone.Checkpoint = None,
    mean: _model.Mean = None,
    std: _model.Std = None,
    size: Annotated[str | None, typer.Option(metavar="N|H,W", help="The backbone's input size.")] = None,
    score_on: Annotated[
        str | None, typer.Option(metavar="SPEC", help="The model that is trained on each set [the first backbone].")
    ] = None,
    training: _backbone.Training = None,
    steps: _backbone.Steps = None,
    draws: Annotated[int, typer.Option(min=1, metavar="N", help="Random sets of each size.")] = 5,
    seeds: Annotated[int, typer.Option(min=1, metavar="N", help="Sets of each size from each other provider.")] = 1,
    keep_small_classes: Annotated[
        bool, typer.Option("--keep-small-classes", help="A class with fewer than --ipc images keeps them all.")
    ] = False,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Test images to use.")] = None,
    root: arguments.Root = None,
    holdout: _data.Holdout = None,
    layout: _data.Layout = None,
    labels: _data.Labels = None,
    file_column: _data.FileColumn = None,
    label_column: _data.LabelColumn = None,
    pixel_range: _data.PixelRange = None,
    seed: arguments.Seed = 0,
    device: arguments.Device = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Keep the sets and the results here.")] = None,
    json_file: arguments.Json = None,
    plot: Plot = None,
    overwrite: arguments.Overwrite = False,
) -> None:
    """Say whether condensing is worth it for a pretrained model. The same command resumes an interrupted run.

    It scores random sets, the most central images and a condensed set, beside training on all the data.
    """
    entry, ipcs = provider_to_compare(provider), arguments.numbers("--ipc", ipc, int)
    options, recipe = parse_options(entry, option), recipe_for(training, steps, 1)
    loading = _model.preprocessing(mean, std, size) | {"checkpoint": checkpoint}
    reading = _data.read_options(holdout, layout, labels, file_column, label_column, pixel_range)
    check_picture(plot)
    read = [data, labels, backbone, checkpoint, score_on, *(option or ())]
    check_outputs([json_file, plot], read, overwrite=overwrite, results=json_file)
    if out is not None:
        check_outside_data(out, [data])

    from shiftplug._condensation.comparison.job import ComparisonJob, Settings
    from shiftplug._condensation.comparison.splits import train_and_test
    from shiftplug._core.runtime import no_progress
    from shiftplug._reports.set_comparison.result import comparison_table, sections

    settings = Settings(
        ipcs=ipcs,
        provider=entry,
        options=options,
        recipe=recipe,
        backbone=backbone,
        loading=loading,
        score_on=score_on,
        keep_small_classes=keep_small_classes,
        draws=draws,
        seeds=seeds,
        seed=seed,
        limit=limit,
        device=device,
        out=out,
    )
    train, test = train_and_test(data, None, reading, root)
    job = ComparisonJob(train, test, settings)
    _data.show_sets(data, {"train": train, "test": test})
    found = job.run(progress_bar, no_progress)

    screen = console(json_file)
    screen.print(printable(found.title), end="\n\n")
    show(screen, comparison_table(found))
    screen.print(printable(found.verdict))
    write_results(json_file, **sections(found))
    if plot is not None:
        found.save_plot(plot)
    job.close()
    note(f"The sets are in {out}" if out else "The sets were not kept; --out DIR keeps them, and `condense` makes one")
