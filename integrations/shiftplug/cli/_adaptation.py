"""The commands of test-time adaptation."""

# ruff: noqa: B008 - a group of flags is immutable, so it may be a default

import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter

import shiftplug
from shiftplug._core.errors import ShiftplugError, short_list
from shiftplug._core.files import can_write_onnx, file_digest
from shiftplug._core.plugins.registry import methods, parse_options, registry, sweep_options
from shiftplug._reports.comparison import compare
from shiftplug._reports.error_tables import ERROR_COLUMNS, RANKING_COLUMNS, rank
from shiftplug._reports.own_files import check_outside_data, holds
from shiftplug._reports.table import parse_columns, table
from shiftplug._reports.versus_source import with_versus_source
from shiftplug.cli import _flags as flags
from shiftplug.cli import _output
from shiftplug.cli._flags import Ints, Masks, Model, Names, Reading, Run, count, flag, names, numbers, output, switch
from shiftplug.cli._output import Tables, console, note, progress_bar, show, show_sets, show_summary, write_results
from shiftplug.cli._overwriting import Files, claim, resolved

if TYPE_CHECKING:
    from shiftplug._adaptation.benchmark import Benchmark
    from shiftplug._adaptation.evaluation.sweep import StreamData, Sweep
    from shiftplug._adaptation.inference import MethodConfig

_MAX_RUNS = 10_000
_LISTED_SHIFTS = 10
_RANKINGS = {"table.md": "markdown", "table.tex": "latex", "table.csv": "csv"}
_PROTOCOLS = "continual, reset, gradual, mixed, correlated, dirichlet, recurring, video, clips, drift or few-classes."


@flags.group("Stream")
@dataclass(frozen=True, kw_only=True)
class Stream:
    data: Annotated[str, flag("NAME_OR_PATH", "cifar10-c, cifar100-c, imagenet-c, a folder of domains, or one set.")]
    split: Annotated[str | None, flag("NAME", "The split to evaluate [test, or else val].")] = None
    clean: Annotated[str | None, flag("NAME_OR_PATH", "Labelled clean images, to measure forgetting.")] = None
    corrupt: Annotated[str | None, flag("NAMES|all", "Regenerate these corruptions from a clean set.")] = None
    corruptions: Annotated[str | None, flag("NAMES", "The corruptions or domains to use, in order [all].")] = None
    shuffle_domains: Annotated[bool, switch("Shuffle their order with the seed.")] = False
    limit: Annotated[int | None, count("Images to use of each domain.")] = None
    class_map: Annotated[str | None, flag("CLASSES|FILE", "The data's class for each output: 3=cat,5=dog.")] = None
    keep_classes: Annotated[str | None, flag("N|NAMES", "Use only N random classes, or these.")] = None
    score_on: Annotated[str | None, flag("all|present", "The outputs that may be predicted [all].")] = None
    predictions: Annotated[Path | None, output("DIR", "Save every prediction, in an .npz for each run.")] = None

    @property
    def settings(self) -> dict[str, Any]:
        """The fields of `StreamSettings` among them."""
        shared = ("shuffle_domains", "limit", "class_map", "keep_classes", "score_on")
        return {name: getattr(self, name) for name in shared}

    def inputs(self, reading: Reading, masks: Masks) -> list[str | Path | None]:
        return [self.data, self.clean, self.class_map, reading.labels, masks.mask_map]

    def source(self, reading: Reading, masks: Masks, root: Path | None) -> "StreamData":
        from shiftplug._adaptation.evaluation.sweep import StreamData

        options = asdict(reading) | asdict(masks) | {"split": self.split, "root": root}
        return StreamData(self.data, self.corrupt, self.corruptions, self.clean, options)


@flags.group("State")
@dataclass(frozen=True, kw_only=True)
class State:
    load_state: Annotated[Path | None, flag("FILE", "Continue the method that --save-state saved.")] = None
    save_state: Annotated[Path | None, output("FILE", "Save the adapted method.")] = None

    @property
    def own(self) -> list[Path | None]:
        """A state may be continued in place. It is then the command's own work, and not an input."""
        saved, loaded = self.save_state, self.load_state
        return [saved] if saved and loaded and resolved(saved) == resolved(loaded) else []

    @property
    def inputs(self) -> list[Path | None]:
        return [] if self.own else [self.load_state]


def _configs(method: Sequence[str], option: list[str] | None) -> list["MethodConfig"]:
    """Each method, with each combination of the values of its options."""
    sweeps = sweep_options([registry().select("method", name) for name in method], option, most=_MAX_RUNS)

    from shiftplug._adaptation.inference import MethodConfig

    return [MethodConfig(name, options) for name, sweep in zip(method, sweeps, strict=True) for options in sweep]


def _check_count(runs: int) -> None:
    if runs > _MAX_RUNS:
        raise ShiftplugError(f"that is more than {_MAX_RUNS:,} runs; give fewer methods, values or seeds")


def _describe(sweep: "Sweep", data: str) -> None:
    """Say how the model and the data were understood, and what is left out."""
    domains = {domain.name: domain.data for domain in sweep.streams[0].domains}
    if sweep.model.assumed:
        note(sweep.model.assumed)
    note(f"Domains, in order: {', '.join(domains)}")
    show_sets(data, domains)
    for seed, subset in {each.settings.seed: each.subset for each in sweep.streams if each.subset}.items():
        if subset.drawn:
            note(f"Classes drawn with seed {seed}: {short_list(subset.names, 15)}")
    streams = [stream for stream in sweep.streams if stream.left_out]
    for name, sets in (("stream", streams), ("clean set", [stream.clean for stream in streams if stream.clean])):
        if counts := sorted({each.images_left_out for each in sets}):
            span = f"{counts[0]:,}" + f" to {counts[-1]:,}" * (len(counts) > 1)
            note(f"Labelled images in the {name}, which no method is scored on: {span}")


def evaluate(
    *,
    method: Annotated[Names, names("NAMES", "Methods to compare, such as source,norm,vdp.")],
    option: flags.Options = None,
    protocol: Annotated[Names, names("NAMES", _PROTOCOLS)] = ("continual",),
    severity: Annotated[Ints | None, numbers(int, "N,...", "From 1 to 5 [5].", least=1)] = None,
    concentration: Annotated[
        flags.Floats | None, numbers(float, "X,...", "Of dirichlet; lower is more skewed [0.1].")
    ] = None,
    rounds: Annotated[int | None, count("Of recurring [3].")] = None,
    shuffle: Annotated[bool, switch("Shuffle each domain's images with the seed.")] = False,
    batch_size: Annotated[
        Ints | None, numbers(int, "N,...", "[200; 64 for large images; 1 for masks or boxes]", least=1)
    ] = None,
    views: Annotated[Ints, numbers(int, "1|2", "2 averages with the mirrored image.", least=1)] = (1,),
    seeds: flags.Seeds = 1,
    part: Annotated[int, count("Make only this part of the runs, counting from 1; report joins the parts.")] = 1,
    parts: Annotated[int, count("How many commands share the runs.")] = 1,
    prompt_plot: Annotated[Path | None, flags.picture("Draw images before and after the prompt.")] = None,
    prediction_plot: Annotated[Path | None, flags.picture("Draw masks or boxes before and after adaptation.")] = None,
    model: Model,
    stream: Stream,
    reading: Reading = Reading(),
    masks: Masks = Masks(),
    state: State = State(),
    run: Run = Run(),
    tables: Tables = Tables(),
    files: Files = Files(),
) -> None:
    """Measure each method's online error, mIoU or mAP on a stream of domains.

    Several values for an option, --protocol, --severity, --concentration, --batch-size or --views give a row each.
    """
    columns = parse_columns(tables.columns, ERROR_COLUMNS)
    inputs = [*model.inputs, *stream.inputs(reading, masks), *state.inputs, *(option or ())]
    outputs = [*tables.paths, prompt_plot, prediction_plot, state.save_state]
    files.check(outputs, inputs, own=state.own, results=tables.json)
    check_outside_data(stream.predictions, [stream.data, stream.clean])
    configs = _configs(method, option)

    from shiftplug._adaptation.evaluation.stream import open_stream
    from shiftplug._adaptation.evaluation.sweep import Extras, Sweep, combinations
    from shiftplug._adaptation.inference import continuing_from
    from shiftplug._core.runtime import choose_device

    axes: dict[str, Any] = {
        "severity": severity or [None],
        "protocol": protocol,
        "concentration": concentration or [None],
        "batch_size": batch_size or [None],
        "views": views,
    }
    every = combinations(axes, range(run.seed, run.seed + seeds), rounds=rounds, shuffle=shuffle, **stream.settings)
    conditions = list(islice(every, _MAX_RUNS + 1))
    _check_count(runs := len(configs) * len(conditions))
    if state.save_state is not None and runs > 1:
        raise ShiftplugError(f"--save-state keeps one method, and this command makes {runs} runs")
    if not part <= parts <= runs:
        raise ShiftplugError(f"--part {part} must be at most --parts {parts}, and that at most the {runs} runs")
    if parts > 1 and (prompt_plot or prediction_plot or not tables.json):
        raise ShiftplugError("a part needs --json, and cannot draw --prompt-plot or --prediction-plot")

    on, classifier = choose_device(run.device), model.load(run.root)
    configs = continuing_from(state.load_state, configs, classifier)
    data, source = stream.source(reading, masks, run.root), shiftplug.Method(classifier).to(on)
    clean = data.clean_set()
    streams = [open_stream(source, data.domains(level, each.seed), each, clean) for level, each in conditions]
    extras = Extras(stream.predictions, state.save_state, prompt_plot, prediction_plot)
    sweep = Sweep(configs, classifier, streams, on, extras, progress_bar)
    if parts > 1:
        sweep.keep_part(part, parts)
    files.check(sweep.check_predictions(), inputs)

    _describe(sweep, stream.data)
    reports = []
    for report, cached in sweep.run_all(progress_bar):
        if cached:
            note(f"{report.method}: kept from a command that stopped")
        reports.append(report)
        tables.keep(reports)
    tables.write(reports, columns=columns)
    if seeds > 1 and not shuffle and any(row.is_repeated for each in compare(reports) for row in each.rows):
        advice = "--shuffle gives each another order"
        note(f"A row has no standard deviation where every seed gave the same errors; {advice}")
    sweep.save_pictures(compare(reports[:1])[0].caption)
    sweep.finished.close()


def benchmark(
    *,
    method: Annotated[Names | None, names("NAMES", "Only these, and source [all that suit the model].")] = None,
    option: flags.Options = None,
    streams: Annotated[Names | None, names("NAMES", "standard, mixed, skewed, video or clean [all].")] = None,
    video: Annotated[str | None, flag("PATH", "Labelled frames of real video [simulated].")] = None,
    severity: Annotated[int | None, count("From 1 to 5 [5].")] = None,
    concentration: Annotated[float | None, flag("X", "Of the skewed stream [0.1].")] = None,
    batch_size: Annotated[int | None, count("[200; 64 for large images; for video, at most 8]")] = None,
    seeds: flags.Seeds = 3,
    out: Annotated[Path, output("DIR", "For the tables, results and finished runs.")] = Path("shiftplug-benchmark"),
    columns: flags.Columns = None,
    model: Model,
    stream: Stream,
    reading: Reading = Reading(),
    masks: Masks = Masks(),
    run: Run = Run(),
    files: Files = Files(),
) -> int:
    """Rank every method that suits a model, on five kinds of stream.

    The same command resumes from its finished runs. Under torchrun, the processes share the runs.
    """
    shown = parse_columns(columns, RANKING_COLUMNS)
    inputs = [*model.inputs, *stream.inputs(reading, masks), video, *(option or ())]
    outputs = [out / name for name in ("results.json", *_RANKINGS)]
    files.check(outputs, inputs, own=[path for path in outputs if _is_of_benchmark(path.expanduser())])
    for folder in (out, stream.predictions):
        check_outside_data(folder, [stream.data, stream.clean, video])
    chosen = list(method or (entry.name if alone else entry.full_name for entry, alone in methods()))
    if not any(name.rpartition(":")[2] == "source" for name in chosen):
        chosen.insert(0, "source")
    configs = _configs(chosen, option)

    from shiftplug._adaptation.benchmark import Benchmark, check_streams, open_streams
    from shiftplug._adaptation.evaluation.stream import StreamSettings
    from shiftplug._adaptation.evaluation.sweep import Extras, Sweep
    from shiftplug._core.processes import sharing_jobs
    from shiftplug._core.runtime import choose_device

    _check_count(len(configs) * len(check_streams(streams)) * seeds)
    order: dict[str, Any] = {"protocol": "dirichlet", "concentration": concentration, "shuffle": True}
    skewed = [
        StreamSettings(**order, **stream.settings, batch_size=batch_size, seed=run.seed + i) for i in range(seeds)
    ]
    with sharing_jobs() as processes:
        say = (lambda _: None) if processes.rank else note
        on, classifier = choose_device(processes.device(run.device)), model.load(run.root)
        data = stream.source(reading, masks, run.root)
        opened = open_streams(streams, shiftplug.Method(classifier).to(on), data, video, severity, skewed, say)
        extras, skip = Extras(stream.predictions), None if method else say
        sweep = Sweep(configs, classifier, opened, on, extras, progress_bar, out / "cells", skip)
        files.check(sweep.check_predictions(), inputs)
        if not processes.rank:
            _describe(sweep, stream.data)
        job = Benchmark(sweep, processes, progress_bar)
        say(
            f"{len(job.runs):,} runs (methods: {len(sweep.methods)}, streams: {len(job.descriptions)}, "
            f"seeds: {seeds}), of which {len(job.outcomes):,} are finished in {out}"
        )
        job.run(progress_bar, note)
    return 0 if processes.rank else _write_ranking(job, out, shown)


def _is_of_benchmark(path: Path) -> bool:
    """A table whose --columns leave out the usual mark is known by its hash in the results."""
    if path.name not in _RANKINGS:
        return holds(path, b'"benchmark": [')
    results = path.with_name("results.json")
    return holds(path, b"harm rank") or (path.is_file() and holds(results, file_digest(path).hex().encode()))


def _write_ranking(job: "Benchmark", out: Path, columns: Sequence[str]) -> int:
    """Rank the methods that finished every run, and return the exit status."""
    reports, failures = job.results()
    ranking = rank({label: runs for label, runs in reports.items() if label not in failures}, job.descriptions)
    show(console(), *ranking.tables(columns))
    for name, kind in _RANKINGS.items():
        _output.write_text(out / name, ranking.export(kind, columns))
    summary: dict[str, Any] = {"tables": {name: file_digest(out.expanduser() / name).hex() for name in _RANKINGS}}
    summary |= {"title": ranking.title, "caption": ranking.caption, "rows": ranking.records(), "failures": failures}
    runs = with_versus_source(run for own in reports.values() for seeds in own.values() for run in seeds)
    write_results(out / "results.json", benchmark=[summary], evaluate=list(map(asdict, runs)))
    for label, reason in failures.items():
        note(f"error: {label} is not ranked, since it failed: {reason}")
    note(f"Wrote {', '.join(_RANKINGS)} and results.json in {out}")
    return 1 if failures else 0


def predict(
    *,
    method: Annotated[str, flag("NAME", "One method, such as vdp-plus; source does not adapt.")],
    option: flags.Options = None,
    data: Annotated[
        list[str], flag("PATH|URL", "Videos or folders of frames; or one URL, camera or pipe. - is standard input.")
    ],
    live: Annotated[
        bool | None, switch("Drop frames to keep up, and reconnect [unless a pipe, or of known length].", "--no-live")
    ] = None,
    pixel_range: flags.PixelRange = None,
    out: Annotated[Path, flag("FILE", "A .csv, a .jsonl, or a detector's COCO .json; - is CSV on standard output.")],
    masks: Annotated[Path | None, output("DIR", "Where a segmenter's masks go [beside --out].")] = None,
    threshold: Annotated[float | None, flag("X", "The least score of a detector's box [0.5; 0 in a .json].")] = None,
    report: Annotated[Path | None, output("FILE", "Also write the drift report, an .html.")] = None,
    report_pictures: Annotated[bool, switch("Show some frames in the report.")] = False,
    allow_ordered: Annotated[bool, switch("Run a method that needs shuffled batches on a video.")] = False,
    batch_size: Annotated[int | None, count("[16; 1 for masks, boxes or a stream]")] = None,
    limit: Annotated[int | None, count("The most frames to predict.")] = None,
    model: Model,
    state: State = State(),
    run: Run = Run(),
    files: Files = Files(),
) -> int:
    """Predict each frame of a video, a folder or a live camera, and adapt as it goes.

    Rows are written as they come. The same command resumes an interrupted run; --overwrite starts it again.
    """
    if "," in method:
        raise ShiftplugError("predict takes one method; evaluate compares several")
    entry = registry().select("method", method)
    options = parse_options(entry, option)

    from shiftplug._adaptation.inference import MethodConfig, continuing_from
    from shiftplug._adaptation.prediction.checkpoint import checkpoint_of, continued_files, identity_of
    from shiftplug._adaptation.prediction.job import PredictionJob
    from shiftplug._adaptation.prediction.output import check_ending
    from shiftplug._core.runtime import choose_device
    from shiftplug._data.frames.sources import Playlist
    from shiftplug._data.parts import ReadOptions
    from shiftplug._reports.drift.page import check_page_name, shifts_in_words

    check_ending(out)
    if report is not None:
        check_page_name(report)
    to_file, beside = out != flags.STDOUT, [report, state.save_state]
    own = [*state.own, *(continued_files(out, beside) if to_file else [])]
    playlist = Playlist(data, ReadOptions(pixel_range=pixel_range).black_and_white, streams=True, live=live)
    files_read = [] if playlist.stream else data  # a stream's address may hold a password
    inputs = [*model.inputs, *files_read, *state.inputs, *(option or ())]
    files.check([out, *beside], inputs, own=own, side_files=[checkpoint_of(out)] if to_file else [])

    on, classifier = choose_device(run.device), model.load(run.root)
    (config,) = continuing_from(state.load_state, [MethodConfig(method, options)], classifier)
    adapting = config.build(classifier, run.seed, on)
    job = PredictionJob(
        adapting,
        playlist,
        out,
        model=classifier,
        report=report,
        report_pictures=report_pictures,
        save_state=state.save_state,
        batch_size=batch_size,
        limit=limit,
        overwrite=files.overwrite,
        identity=identity_of(entry, options, run.seed, adapting, classifier, state.load_state, model.task),
        masks=masks,
        threshold=threshold,
        allow_ordered=allow_ordered,
        inputs=[pair.partition("=")[2] or pair for pair in option or ()],
    )

    sides = classifier.preprocessing.size
    read_at = f"{sides[0]} x {sides[1]}" if sides else "each frame's own size; --size gives the model's"
    show_summary(f"Data: {short_list(files_read) or playlist.name}", [*playlist.summary(), ("read at", read_at)])
    if classifier.assumed:
        note(classifier.assumed)
    if job.resumes and job.is_live:
        note(f"Adding to {out}; the method is as it was last saved")
    elif job.resumes:
        note(f"Going on with {out}: the rows and the method are as they were after {job.position.rows:,} frames")
    with progress_bar(entry.name) as advance:
        signal = job.run(advance)

    predictor = job.predictor
    skipped = f"; skipped {predictor.unreadable:,} that could not be read" if predictor.unreadable else ""
    note(f"Predicted {job.position.rows:,} frames{f' in {out}' if to_file else ''}{skipped}")
    if playlist.stream and playlist.stream.losses:
        note(playlist.stream.losses)
    if predictor.masks is not None:
        note(f"Masks: {predictor.masks.path}")
    if predictor.log is not None:
        note(f"Drift report: {report}")
        for shift in shifts_in_words(predictor.log)[-_LISTED_SHIFTS:] or ["no shift"]:
            note(f"  {shift}")
    for line in str(predictor.gain() or "").splitlines():
        note(line)
    if signal is None:
        return 0
    note("Stopped; the same command goes on from here" if to_file else "Stopped")
    return 128 + signal


def freeze(
    state: Annotated[Path, Parameter(help="What --save-state or method.save wrote.")],
    /,
    *,
    out: Annotated[Path, output("FILE", "The .onnx or .pt2 file to write.", (".onnx", ".pt2"))],
    domain: Annotated[int | None, count("Treat every image as of this domain [each image's own].", least=0)] = None,
    prompt_only: Annotated[bool, switch("Write just the image filter.")] = False,
    input: Annotated[Literal["float", "rgb", "bgr"], flag("KIND", "Or a camera's HWC bytes: rgb or bgr.")] = "float",
    frame_size: Annotated[Ints | None, numbers(int, "H,W", "The camera's; the file then resizes frames.")] = None,
    data: Annotated[str | None, flag("NAME_OR_PATH", "Also check the file on a few of these images.")] = None,
    root: flags.Root = None,
    model: Model,
    files: Files = Files(),
) -> None:
    """Write an adapted method as one ONNX or .pt2 file.

    The file learns no more, and runs without shiftplug. Its images have --size, or else the size of the state's.
    """
    if out.suffix.lower() == ".onnx" and not can_write_onnx():
        raise ShiftplugError('writing ONNX needs an extra: pip install "shiftplug[onnx]"')
    files.check([out], [state, data, *model.inputs])

    from shiftplug._adaptation.freezing.job import write_frozen

    classifier = model.load(root)
    method = shiftplug.Method.load(state, classifier)
    size = None if model.size is None else classifier.preprocessing.size
    frames: dict[str, Any] = {"size": size, "order": None if input == "float" else input, "frame_size": frame_size}
    written = write_frozen(method, out, data=data, domain=domain, prompt_only=prompt_only, note=note, **frames)

    def batch_of(shape: tuple[int, ...]) -> str:
        return f"({', '.join(map(str, (written.batch or 'N', *shape)))})"

    row = [
        out,
        method.provenance["method"] + ("" if domain is None else f", domain {domain}"),
        f"images {batch_of(written.shape)}" + ("" if input == "float" else f", {input.upper()} bytes"),
        ", ".join(f"{name} {batch_of(shape)}" for name, shape in written.outputs.items()),
        f"{written.size / 1e6:.1f}",
        f"{written.difference:.0e}",
    ]
    show(console(), table("Frozen model", ["file", "method", "input", "output", "MB", "checked to"], [row], left=4))


def pick(
    *,
    data: Annotated[list[str], flag("PATH", "A video or a folder of frames. Repeat it for more.")],
    pixel_range: flags.PixelRange = None,
    out: Annotated[Path, output("DIR", "A new folder for the frames, labels.csv and the page.")],
    count: Annotated[int, flags.count("Frames to pick.")] = 32,
    add: Annotated[bool, switch("Pick more frames into --out, and keep its labels.")] = False,
    batch_size: Annotated[int | None, flags.count("[16; 1 for masks or boxes]")] = None,
    limit: Annotated[int | None, flags.count("The most frames to read.")] = None,
    config: Annotated[Path | None, flag("FILE", "Read flags from a TOML or YAML file.")] = None,
    model: Model,
    run: Run = Run(),
) -> None:
    """Choose the frames that are most worth labelling, and write a page to label them on.

    Near-duplicates are skipped. A folder that holds anything is never replaced.
    """
    check_outside_data(out, data)

    from shiftplug._adaptation.labelling.folder import IMAGES, PAGE, TABLE, Folder
    from shiftplug._adaptation.labelling.pick import Picker
    from shiftplug._adaptation.prediction.predictor import PredictOptions
    from shiftplug._core.runtime import choose_device
    from shiftplug._data.frames.sources import Playlist, frames_in
    from shiftplug._data.parts import ReadOptions
    from shiftplug._models.tasks import CLASSIFICATION, SEGMENTATION

    folder = Folder(out, add=add)
    claim(out)
    playlist = Playlist(data, ReadOptions(pixel_range=pixel_range).black_and_white)
    on, classifier = choose_device(run.device), model.load(run.root)
    picker = Picker(classifier, count, run.seed, PredictOptions(limit=limit, batch_size=batch_size), on)
    to, total = picker.predictor.preprocessing, min(filter(None, (playlist.count, limit)), default=0)

    show_summary(f"Data: {short_list(data)}", playlist.summary())
    if classifier.assumed:
        note(classifier.assumed)
    with progress_bar("pick") as advance:
        earlier = frames_in(folder.earlier, to)
        picked = picker.choose(playlist.frames(to), earlier, lambda done, _: advance(done, total))
    if not picked:
        raise ShiftplugError(f"every frame repeats one in {out}, so none was added; give other --data")
    folder.write(picked, playlist, to, picker.predictor.classes)

    note(f"Picked {len(picked):,} {'more ' * add}frame{'s' * (len(picked) > 1)} into {out / IMAGES}")
    if picker.predictor.task == CLASSIFICATION:
        note(f"Open {out / PAGE} to label them, and save its file as {out / TABLE}; or fill in that column `label`.")
    elif picker.predictor.task == SEGMENTATION:
        note(f"Save a PNG of class numbers for each, of the same name and size, such as {out / 'masks' / '001.png'}.")
    else:
        note(f"Save their boxes as COCO's {out / 'annotations.json'}, or as YOLO or VOC files in {out / 'labels'}.")
    given = [*vars(model).items(), *(("data", each) for each in data), ("pixel-range", pixel_range), ("root", run.root)]
    same = [word for name, value in given if value is not None for word in (f"--{name}", flags.as_typed(value))]
    command = ["shiftplug", "predict", "--method", "few-labels", "-o", f"labelled={out}", *same]
    note(f"Then: {shlex.join(command)} --out predictions.csv --report drift.html")
