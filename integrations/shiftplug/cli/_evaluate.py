"""`shiftplug evaluate`"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

import shiftplug
from shiftplug._core.errors import ShiftplugError, short_list
from shiftplug._core.plugins.option_pairs import sweep_options
from shiftplug._core.plugins.registry import registry
from shiftplug._reports.comparison import compare
from shiftplug._reports.own_files import check_outside_data
from shiftplug.cli import _arguments as arguments
from shiftplug.cli import _data, _model, _reports, _stream
from shiftplug.cli._output import note, progress_bar
from shiftplug.cli._overwriting import check_outputs, same_file
from shiftplug.cli._stream import MAX_RUNS


def _text(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def evaluate(
    *,
    method: Annotated[str, _text("NAMES", "Methods to compare, such as source,norm,vdp.")],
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
    severity: Annotated[str | None, _text("N,...", "Of the corruptions, from 1 to 5 [5].")] = None,
    protocol: Annotated[
        str,
        _text(
            "NAMES",
            "continual, reset, gradual, mixed, correlated, dirichlet, recurring, video, clips, drift, few-classes.",
        ),
    ] = "continual",
    concentration: Annotated[
        str | None, _text("X,...", "Of the protocol dirichlet; lower is more skewed [0.1].")
    ] = None,
    shuffle: Annotated[bool, typer.Option("--shuffle", help="Shuffle each domain's images with the seed.")] = False,
    shuffle_domains: _stream.ShuffleDomains = False,
    keep_classes: _stream.KeepClasses = None,
    score_on: _stream.ScoreOn = None,
    rounds: Annotated[int | None, typer.Option(min=1, metavar="N", help="Of the protocol recurring [3].")] = None,
    batch_size: Annotated[str | None, _text("N,...", "[200; 64 for large images; 1 for masks or boxes]")] = None,
    limit: _stream.Limit = None,
    views: Annotated[str, _text("1|2", "2 averages each prediction with the mirrored image's.")] = "1",
    option: arguments.Options = None,
    seed: arguments.Seed = 0,
    seeds: _stream.Seeds = 1,
    device: arguments.Device = None,
    load_state: _model.LoadState = None,
    save_state: _model.SaveState = None,
    json_file: arguments.Json = None,
    csv: _reports.Csv = None,
    markdown: _reports.Markdown = None,
    latex: _reports.Latex = None,
    plot: _reports.Plot = None,
    prompt_plot: Annotated[Path | None, _text("FILE", "Draw images before and after the prompt.")] = None,
    prediction_plot: Annotated[Path | None, _text("FILE", "Draw masks or boxes before and after adaptation.")] = None,
    predictions: _stream.Predictions = None,
    overwrite: arguments.Overwrite = False,
) -> None:
    """Measure each method's online error, mIoU or mAP on a stream of domains.

    Several values for an option, or for --protocol, --concentration, --severity, --batch-size or --views, give a row
    each.
    """
    names = arguments.names("--method", method)
    entries = [registry().select("method", name) for name in names]
    sweeps = sweep_options(entries, option, most=MAX_RUNS)
    preprocessing = _model.preprocessing(mean, std, size)
    reading = _data.read_options(holdout, layout, labels, file_column, label_column, pixel_range)
    reading |= _data.mask_options(mask_map, ignore) | {"split": split}
    outputs = _reports.Outputs(json_file, csv, markdown, latex, plot)
    _reports.check_picture(prompt_plot)
    _reports.check_picture(prediction_plot)
    if save_state == arguments.STDOUT:
        raise ShiftplugError("--save-state takes the name of a file, not '-'")
    own = [save_state] if same_file(save_state, load_state) else []  # a state may be continued in place
    read = [model, checkpoint, classes, data, clean, labels, mask_map, class_map, None if own else load_state]
    written = [*outputs.paths, prompt_plot, prediction_plot, save_state]
    check_outputs(written, [*read, *(option or ())], overwrite=overwrite, own=own, results=json_file)
    check_outside_data(predictions, [data, clean])

    from shiftplug._adaptation.evaluation.class_subset import check_keep_classes
    from shiftplug._adaptation.evaluation.job import continuing_from, domain_loader, load_clean
    from shiftplug._adaptation.evaluation.sweep import Conditions, MethodConfig, Sweep
    from shiftplug._core.runtime import choose_device
    from shiftplug._reports.run_cache import RunCache

    conditions = Conditions(
        protocols=arguments.names("--protocol", protocol),
        rounds=rounds,
        concentrations=list(dict.fromkeys(arguments.numbers("--concentration", concentration, float) or [None])),
        shuffle=shuffle,
        shuffle_domains=shuffle_domains,
        severities=_counts("--severity", severity),
        batch_sizes=_counts("--batch-size", batch_size),
        views=_counts("--views", views),
        seeds=range(seed, seed + min(seeds, MAX_RUNS + 1)),
        limit=limit,
        keep_classes=check_keep_classes(keep_classes),
        score_on=score_on,
        class_map=class_map,
    )
    configs = [MethodConfig(name, options) for name, sweep in zip(names, sweeps, strict=True) for options in sweep]
    runs = len(configs) * len(conditions)
    if runs > MAX_RUNS:
        raise ShiftplugError(f"that is more than {MAX_RUNS:,} runs; give fewer values or seeds")
    if save_state is not None and runs > 1:
        raise ShiftplugError(f"--save-state keeps one method, and this command makes {runs} runs")

    on = choose_device(device)
    classifier = shiftplug.load_model(
        model, checkpoint=checkpoint, weights=weights, classes=classes, task=task, root=root, **preprocessing
    )
    if load_state is not None:
        configs = continuing_from(load_state, configs, classifier)

    load = domain_loader(data, root, corrupt, corruptions, reading)
    clean_set = None if clean is None else load_clean(clean, data, root, reading)
    sweep = Sweep(configs, classifier, conditions.open(classifier, load, clean_set, on), on)
    check_outputs(sweep.check_predictions(predictions), read, overwrite=overwrite)
    if prompt_plot is not None and not sweep.prompting:
        raise ShiftplugError("--prompt-plot needs a method that has a prompt")
    if prediction_plot is not None and not sweep.streams[0].scorings:
        raise ShiftplugError("--prediction-plot draws masks or boxes, and this model is a classifier")
    album = None if prediction_plot is None else sweep.keep_frames()
    if save_state is not None and not sweep.savable:
        raise ShiftplugError(f"{names[0]} does not derive from shiftplug.Method, so its state cannot be saved")

    domains = {domain.name: domain.data for domain in sweep.streams[0].domains}
    if classifier.assumed:
        note(classifier.assumed)
    note(f"Domains, in order: {', '.join(domains)}")
    _data.show_sets(data, domains)
    for own_seed, subset in {stream.seed: stream.subset for stream in sweep.streams if stream.subset}.items():
        if subset.drawn:
            note(f"Classes drawn with seed {own_seed}: {short_list(subset.names, 15)}")
    reports, finished = [], RunCache()
    saved: dict[str, Any] = {"previews": prompt_plot is not None, "save_state": save_state, "predictions": predictions}
    for report, kept in sweep.run(progress_bar, finished, **saved):
        if kept:
            note(f"{report.method}: kept from a command that stopped")
        reports.append(report)
        outputs.keep(reports)
    outputs.write(reports)
    if seeds > 1 and not shuffle and any(row.is_repeated for table in compare(reports) for row in table.rows):
        note("A row has no deviation where every seed gave the same errors; --shuffle gives each another order")
    if prompt_plot is not None:
        from shiftplug._reports.plots.image_plots import save_prompt_plot

        save_prompt_plot(sweep.previews, compare(reports[:1])[0].caption, prompt_plot)
    if album is not None and prediction_plot is not None:
        from shiftplug._reports.plots.image_plots import save_prediction_plot

        save_prediction_plot(album.frames, compare(reports[:1])[0].caption, prediction_plot)
    finished.close()


def _counts(flag: str, text: str | None) -> Sequence[Any]:
    """Whole numbers from 1, each once; or None alone, which stands for the default."""
    if text is None:
        return [None]
    values = list(dict.fromkeys(arguments.numbers(flag, text, int)))
    if min(values) < 1:
        raise ShiftplugError(f"{flag} must be 1 or more, not {min(values)}")
    return values
