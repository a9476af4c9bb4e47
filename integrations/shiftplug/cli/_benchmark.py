"""`shiftplug benchmark`"""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import shiftplug
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import write_atomically
from shiftplug._core.plugins.option_pairs import sweep_options
from shiftplug._core.plugins.registry import methods, registry
from shiftplug._reports.exports import ranking_csv, ranking_latex, ranking_markdown
from shiftplug._reports.own_files import check_outside_data
from shiftplug._reports.ranking import rank
from shiftplug._reports.tables import ranking_tables
from shiftplug._reports.versus_source import with_versus_source
from shiftplug.cli import _arguments as arguments
from shiftplug.cli import _data, _model, _stream
from shiftplug.cli._output import console, note, progress_bar, show, write_results
from shiftplug.cli._overwriting import check_outputs, holds

if TYPE_CHECKING:
    from shiftplug._adaptation.benchmark.cells import Cells

_RESULTS = "results.json"
_TABLES = {"table.md": ranking_markdown, "table.tex": ranking_latex, "table.csv": ranking_csv}


def benchmark(
    *,
    model: _model.Model,
    checkpoint: _model.Checkpoint = None,
    weights: _model.Weights = None,
    task: _model.Task = None,
    classes: _model.Classes = None,
    class_map: _stream.ClassMap = None,
    mean: _model.Mean = None,
    std: _model.Std = None,
    size: arguments.Size = None,
    data: _stream.Domains,
    clean: _stream.Clean = None,
    video: Annotated[
        str | None, typer.Option(metavar="PATH", help="Labelled frames of real video [simulated from --data].")
    ] = None,
    root: arguments.Root = None,
    holdout: _data.Holdout = None,
    layout: _data.Layout = None,
    labels: _data.Labels = None,
    file_column: _data.FileColumn = None,
    label_column: _data.LabelColumn = None,
    pixel_range: _data.PixelRange = None,
    split: _data.Split = None,
    mask_map: _data.MaskMap = None,
    ignore: _data.Ignore = None,
    corrupt: _stream.Corrupt = None,
    corruptions: _stream.Corruptions = None,
    severity: Annotated[int | None, typer.Option(metavar="N", help="Of the corruptions, from 1 to 5 [5].")] = None,
    method: Annotated[
        str | None, typer.Option(metavar="NAMES", help="Only these, and source [all that suit the model].")
    ] = None,
    option: arguments.Options = None,
    streams: Annotated[
        str | None, typer.Option(metavar="NAMES", help="Among standard, mixed, skewed, video and clean [all].")
    ] = None,
    concentration: Annotated[
        float | None, typer.Option(metavar="X", help="Of the skewed stream; lower is more skewed [0.1].")
    ] = None,
    shuffle_domains: _stream.ShuffleDomains = False,
    keep_classes: _stream.KeepClasses = None,
    score_on: _stream.ScoreOn = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="[200; 64 for large images; for video, at most 8]")
    ] = None,
    limit: _stream.Limit = None,
    seed: arguments.Seed = 0,
    seeds: _stream.Seeds = 3,
    device: arguments.Device = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the table, the results and the finished cells.")] = Path(
        "shiftplug-benchmark"
    ),
    predictions: _stream.Predictions = None,
    overwrite: arguments.Overwrite = False,
) -> int:
    """Rank every method that suits a model, on five kinds of stream.

    The same command goes on from its finished cells. Under torchrun, the processes share the cells.
    """
    installed = [entry.name if alone else entry.full_name for entry, alone in methods()]
    names = installed if method is None else arguments.names("--method", method)
    if not any(name.rpartition(":")[2] == "source" for name in names):
        names.insert(0, "source")
    sweeps = sweep_options([registry().select("method", name) for name in names], option, most=_stream.MAX_RUNS)
    preprocessing = _model.preprocessing(mean, std, size)
    reading = _data.read_options(holdout, layout, labels, file_column, label_column, pixel_range)
    reading |= _data.mask_options(mask_map, ignore) | {"split": split}
    read = [model, checkpoint, classes, data, clean, video, labels, mask_map, class_map, *(option or ())]
    marks = {out / _RESULTS: b'"benchmark": [', **{out / name: b"harm rank" for name in _TABLES}}
    check_outputs(list(marks), read, overwrite=overwrite, own=[path for path in marks if holds(path, marks[path])])
    for folder in (out, predictions):
        check_outside_data(folder, [data, clean, video])

    from shiftplug._adaptation.benchmark import streams as benchmark_streams
    from shiftplug._adaptation.benchmark.cells import Cells
    from shiftplug._adaptation.benchmark.methods import refusals
    from shiftplug._adaptation.evaluation.protocols import check_concentration
    from shiftplug._adaptation.evaluation.sweep import MethodConfig
    from shiftplug._core.processes import sharing_jobs
    from shiftplug._core.runtime import choose_device

    wanted = list(benchmark_streams.STREAMS) if streams is None else arguments.names("--streams", streams)
    benchmark_streams.check_streams(wanted)
    check_concentration("dirichlet", concentration)
    configs = [MethodConfig(name, options) for name, sweep in zip(names, sweeps, strict=True) for options in sweep]
    if len(configs) * len(wanted) * seeds > _stream.MAX_RUNS:
        raise ShiftplugError(f"that is more than {_stream.MAX_RUNS:,} cells; give fewer methods, values or seeds")
    settings: dict[str, Any] = {"batch_size": batch_size, "limit": limit, "concentration": concentration}
    settings |= {"shuffle_domains": shuffle_domains, "keep_classes": keep_classes}
    settings |= {"score_on": score_on, "class_map": class_map}

    with sharing_jobs() as processes:
        say = (lambda _: None) if processes.rank else note
        on = choose_device(processes.device(device))
        classifier = shiftplug.load_model(
            model, checkpoint=checkpoint, weights=weights, classes=classes, task=task, root=root, **preprocessing
        )
        shifts: dict[str, Any] = {"corrupt": corrupt, "corruptions": corruptions, "severity": severity}
        loaded = benchmark_streams.load_benchmark_data(
            data, root=root, clean=clean, video=video, options=reading, **shifts
        )
        opened, source = {}, shiftplug.Method(classifier).to(on)
        for name in wanted:
            if (reason := benchmark_streams.why_not(name, loaded, seed)) is None:
                opened[name] = benchmark_streams.open_streams(name, source, loaded, range(seed, seed + seeds), settings)
            elif streams is None:
                say(f"Left out the {name} stream: {reason}")
            else:
                raise ShiftplugError(f"there can be no {name} stream: {reason}")
        first = next(iter(opened.values()))[0]
        # A method that was named, or given options, is meant to run, so its refusal is an error.
        refused = refusals([each for each in configs if not (method or each.options)], classifier, first, on)
        for name, reason in refused.items():
            say(f"Left out {name}: {reason}")
        suited = [config for config in configs if config.name not in refused]

        cells = Cells(suited, classifier, opened, on, out / "cells", processes)
        check_outputs(cells.sweep.check_predictions(predictions), read, overwrite=overwrite)
        if classifier.assumed:
            say(classifier.assumed)
        if not processes.rank:
            _data.show_sets(data, {domain.name: domain.data for domain in first.domains})
        cells.find_finished(progress_bar)
        say(
            f"{len(cells.cells):,} cells (methods: {len(suited)}, streams: {len(opened)}, seeds: {seeds}), "
            f"of which {len(cells.outcomes):,} are finished in {out}"
        )
        cells.run(progress_bar, predictions, note)
    if processes.rank:
        return 0
    return _write(cells, {name: benchmark_streams.describe(own[0]) for name, own in opened.items()}, out)


def _write(cells: "Cells", streams: dict[str, str], out: Path) -> int:
    """Rank the methods that finished every cell, and return the exit status."""
    reports, failures = cells.reports(), cells.failures()
    if failed := next((reason for label, reason in failures.items() if label.rpartition(":")[2] == "source"), None):
        raise ShiftplugError(f"every gain is measured against source, which failed: {failed}")
    ranking = rank({label: runs for label, runs in reports.items() if label not in failures}, streams)
    screen = console()
    show(screen, *ranking_tables(ranking, screen.width))
    runs = with_versus_source(run for own in reports.values() for seeds in own.values() for run in seeds)
    summary = {"title": ranking.title, "caption": ranking.caption, "rows": ranking.records(), "failures": failures}
    write_results(out / _RESULTS, benchmark=[summary], evaluate=list(map(asdict, runs)))
    for name, written in _TABLES.items():
        write_atomically(out / name, written(ranking).encode(errors="backslashreplace"))
    for label, reason in failures.items():
        note(f"error: {label} is not ranked, since it failed: {reason}")
    note(f"Wrote {', '.join(_TABLES)} and {_RESULTS} in {out}")
    return 1 if failures else 0
