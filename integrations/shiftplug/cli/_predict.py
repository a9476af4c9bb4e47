"""`shiftplug predict`"""

from pathlib import Path
from typing import Annotated

import typer

import shiftplug
from shiftplug._core.errors import ShiftplugError, short_list
from shiftplug._core.plugins.option_pairs import parse_options
from shiftplug._core.plugins.registry import registry
from shiftplug.cli import _arguments as arguments
from shiftplug.cli import _data, _model
from shiftplug.cli._output import note, progress_bar
from shiftplug.cli._overwriting import check_outputs, same_file

_LISTED_SHIFTS = 10


def predict(
    *,
    method: Annotated[str, typer.Option(metavar="NAME", help="One method, such as vdp-plus; source does not adapt.")],
    model: _model.Model,
    checkpoint: _model.Checkpoint = None,
    weights: _model.Weights = None,
    classes: _model.Classes = None,
    task: _model.Task = None,
    mean: _model.Mean = None,
    std: _model.Std = None,
    size: arguments.Size = None,
    data: Annotated[list[str], typer.Option(metavar="PATH", help="A video or a folder of frames. Repeat it for more.")],
    out: Annotated[
        Path,
        typer.Option(metavar="FILE", help="A .csv, a .jsonl, or a detector's COCO .json; - is CSV on standard output."),
    ],
    masks: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where a segmenter's masks go [beside --out].")
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(metavar="X", help="The least score of a detector's box [0.5; 0 in a .json].")
    ] = None,
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the drift report, an .html.")] = None,
    report_pictures: Annotated[
        bool, typer.Option("--report-pictures", help="Show small pictures of some frames in the report.")
    ] = False,
    allow_ordered: Annotated[
        bool, typer.Option("--allow-ordered", help="Run a method that needs shuffled batches on a video.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace outputs that exist, and start from the first frame.")
    ] = False,
    root: arguments.Root = None,
    pixel_range: _data.PixelRange = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Frames answered together [16; 1 for masks and boxes].")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="The most frames to play, in all.")] = None,
    option: arguments.Options = None,
    seed: arguments.Seed = 0,
    device: arguments.Device = None,
    load_state: _model.LoadState = None,
    save_state: _model.SaveState = None,
) -> None:
    """Answer each frame of a video or a folder, and adapt without labels.

    Rows are written as they come. If the run is stopped, the same command goes on where it was.
    """
    if "," in method:
        raise ShiftplugError("predict takes one method; evaluate compares several")
    entry = registry().select("method", method)
    options, preprocessing = parse_options(entry, option), _model.preprocessing(mean, std, size)
    ends = arguments.numbers("--pixel-range", pixel_range, float)
    if masks == arguments.STDOUT:
        raise ShiftplugError("--masks takes the name of a folder, not '-'")
    if arguments.STDOUT in (save_state, report):
        raise ShiftplugError("--save-state and --report take the name of a file, not '-'")

    from shiftplug._adaptation.evaluation.job import continuing_from
    from shiftplug._adaptation.evaluation.sweep import MethodConfig
    from shiftplug._adaptation.prediction.checkpoint import checkpoint_of, continued_files, hash_of
    from shiftplug._adaptation.prediction.job import PredictionJob
    from shiftplug._adaptation.prediction.output import check_ending
    from shiftplug._core.fingerprints import code_fingerprint, content_fingerprint
    from shiftplug._core.paths import short_path
    from shiftplug._core.runtime import choose_device
    from shiftplug._data.frames.paths import Playlist
    from shiftplug._data.parts import ReadOptions
    from shiftplug._models.fingerprint import model_fingerprint
    from shiftplug._reports.drift.page import check_page_name

    own = [save_state] if same_file(save_state, load_state) else []  # a state may be continued in place
    read = [model, checkpoint, classes, *data, *(option or ()), None if own else load_state]
    check_ending(out)
    if report is not None:
        check_page_name(report)
    side_files = [] if out == arguments.STDOUT else [checkpoint_of(out)]
    own += continued_files(out, [report, save_state]) if side_files else []
    check_outputs([out, report, save_state], read, overwrite=overwrite, own=own, side_files=side_files)
    playlist = Playlist(data, ReadOptions(pixel_range=ends).black_and_white)

    on = choose_device(device)
    classifier = shiftplug.load_model(
        model, checkpoint=checkpoint, weights=weights, classes=classes, root=root, task=task, **preprocessing
    )
    config = MethodConfig(method, options)
    if load_state is not None:
        (config,) = continuing_from(load_state, [config], classifier)
    adapting = config.build(classifier, seed, on)
    identity = {
        "method": entry.name,
        "options": content_fingerprint(options),
        "seed": seed,
        "weights": adapting.provenance["model"]["sha256"],
        "model": model_fingerprint(classifier),
        "classes": classifier.classes,
        "code": code_fingerprint(entry),
        "loaded state": load_state and hash_of(load_state),
        "task": task,
        "masks": masks and str(masks),
        "threshold": threshold,
    }
    job = PredictionJob(
        adapting,
        playlist,
        out,
        model=classifier,
        report=report,
        report_pictures=report_pictures,
        save_state=save_state,
        name=short_list(map(short_path, data)),
        batch_size=batch_size,
        limit=limit,
        overwrite=overwrite,
        identity=identity,
        masks=masks,
        threshold=threshold,
        allow_ordered=allow_ordered,
        inputs=[*data, *(pair.partition("=")[2] or pair for pair in option or ())],
    )

    sides = classifier.preprocessing.size
    read_at = f"{sides[0]} x {sides[1]}" if sides else "each frame's own size; --size gives the model's"
    _data.show_summary(f"Data: {short_list(data)}", [*playlist.summary(), ("read at", read_at)])
    if classifier.assumed:
        note(classifier.assumed)
    if job.resumes:
        note(f"Going on with {out}: the rows and the method are as they were after {job.position.rows:,} frames")
    with progress_bar(entry.name) as advance:
        outcome = job.run(lambda done, total: advance(done, total or None))  # type: ignore[arg-type]

    skipped = f"; skipped {outcome.unreadable:,} that could not be read" * bool(outcome.unreadable)
    note(f"Answered {outcome.rows:,} frames{f' in {out}' * bool(side_files)}{skipped}")
    if outcome.masks is not None:
        note(f"Masks: {outcome.masks}")
    if outcome.shifts is not None:
        note(f"Drift report: {report}")
        for shift in outcome.shifts[-_LISTED_SHIFTS:] or ["no shift"]:
            note(f"  {shift}")
    if outcome.signal is not None:
        note("Stopped" + "; the same command goes on from here" * bool(side_files))
        raise typer.Exit(128 + outcome.signal)
