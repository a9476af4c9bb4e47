"""Many runs on one model. All of them are checked before the first one starts, and one method is held at a time."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shiftplug._adaptation.evaluation.domains import load_domains
from shiftplug._adaptation.evaluation.labelled import (
    known_hashes,
    label_record,
    labels_wanted,
    picked_digest,
    require_labels,
    without_labelled,
)
from shiftplug._adaptation.evaluation.online import run_stream
from shiftplug._adaptation.evaluation.peak_memory import release_memory
from shiftplug._adaptation.evaluation.previews import FrameAlbum, RunPictures
from shiftplug._adaptation.evaluation.record import (
    check_predictions,
    has_predictions,
    hashes_of,
    read_through,
    saved_provenance,
    state_hash,
    surroundings,
)
from shiftplug._adaptation.evaluation.stream import Stream, StreamSettings
from shiftplug._adaptation.inference import inspect, try_method
from shiftplug._adaptation.method import Method, adapt
from shiftplug._core.errors import ShiftplugError, short_list
from shiftplug._core.fingerprints import content_fingerprint, key_digest
from shiftplug._core.paths import without_paths
from shiftplug._core.plugins.registry import registry
from shiftplug._core.runtime import Progress, ProgressBar, no_progress
from shiftplug._data.image_set import ImageSet
from shiftplug._models.fingerprint import model_fingerprint
from shiftplug._reports.labels import method_labels
from shiftplug._reports.plots.image_plots import PromptPreview, save_prediction_plot, save_prompt_plot
from shiftplug._reports.results import Report, RunCache

Domains = Mapping[str, ImageSet]


@dataclass(frozen=True)
class MethodConfig:
    """A method with one value for each option that was given."""

    name: str
    options: Mapping[str, Any] = field(default_factory=dict)
    state: Path | None = None  # to continue from

    def build(self, model: nn.Module, seed: int, device: torch.device) -> Method:
        if self.state is None:
            return adapt(self.name, model, seed=seed, **self.options).to(device)
        return Method.load(self.state, model, **self.options).to(device)


def continuing_from(state: Path | None, configs: list[MethodConfig], model: nn.Module) -> list[MethodConfig]:
    """`configs`, with those of the method that was saved in `state` set to continue from it."""
    if state is None:
        return configs
    saved = Method.load(state, model).provenance["method"]
    continued = {config.name for config in configs if registry().select("method", config.name).name == saved}
    if not continued:
        raise ShiftplugError(f"{state} is a state of {saved}, which --method does not name")
    return [replace(config, state=state) if config.name in continued else config for config in configs]


@dataclass(frozen=True)
class StreamData:
    """The images of a sweep, by their names or paths. `options` are more keywords of `load_domains`."""

    source: str
    corrupt: str | None
    corruptions: str | None
    clean: str | None
    options: Mapping[str, Any]
    _loaded: dict[tuple[int | None, int], Domains] = field(default_factory=dict, init=False)

    def domains(self, severity: int | None, seed: int) -> Domains:
        """Each is read once. The seed matters only to regenerated ones."""
        seed = seed if self.corrupt else 0
        if (severity, seed) not in self._loaded:
            shifts: dict[str, Any] = {"corrupt": self.corrupt, "corruptions": self.corruptions, "severity": severity}
            self._loaded[severity, seed] = load_domains(self.source, seed=seed, **shifts, **self.options)
        return self._loaded[severity, seed]

    def others(self, source: str) -> Domains:
        """Other images, read with the options that hold for any data of the same kind."""
        shared = ("root", "file_column", "label_column", "pixel_range", "mask_map", "ignore")
        return load_domains(source, **{name: self.options[name] for name in shared})

    def clean_set(self) -> ImageSet | None:
        if self.clean is None:
            return None
        sets = load_domains(self.clean, **self.options) if self.clean == self.source else self.others(self.clean)
        if len(sets) > 1:
            raise ShiftplugError(f"--clean takes one set, and {self.clean} has several: {short_list(sets)}")
        return next(iter(sets.values()))


def combinations(
    *,
    severities: Sequence[int | None],
    protocols: Sequence[str],
    concentrations: Sequence[float | None],
    batch_sizes: Sequence[int | None],
    views: Sequence[int],
    seeds: Sequence[int],
    rounds: int | None,
    shuffle: bool,
    **shared: Any,
) -> Iterator[tuple[int | None, StreamSettings]]:
    """The severity and the settings of each stream. None stands for a default."""

    def takes(protocol: str, owner: str) -> bool:
        """Whether `protocol` gets a setting of `owner`. One that no protocol owns goes to all, and is refused."""
        return protocol == owner or owner not in protocols

    orders = [(name, each if takes(name, "dirichlet") else None) for name in protocols for each in concentrations]
    axes: list[Any] = [dict.fromkeys(values) for values in (severities, orders, batch_sizes, views)]
    for severity, (protocol, concentration), batch_size, view_count in product(*axes):
        settings = StreamSettings(
            protocol=protocol,
            rounds=rounds if takes(protocol, "recurring") else None,
            concentration=concentration,
            shuffle=shuffle and (protocol != "video" or len(protocols) == 1),
            batch_size=batch_size,
            views=view_count,
            **shared,
        )
        for seed in seeds:
            yield severity, replace(settings, seed=seed)


@dataclass(frozen=True)
class Extras:
    """Where a sweep writes what it gives beside its reports."""

    predictions: Path | None = None
    state: Path | None = None
    prompt_plot: Path | None = None
    prediction_plot: Path | None = None


@dataclass(frozen=True)
class Run:
    """One method on one stream."""

    config: MethodConfig
    stream: Stream
    label: str  # the method's name, and what sets it apart from the published method and from the others
    hashes: dict[str, str]  # of its code, and of the files that its options name
    has_prompt: bool


class Sweep:
    """Evaluates every method on every stream. A run that finished in `folder` counts whatever hardware it ran on."""

    def __init__(
        self,
        configs: Sequence[MethodConfig],
        model: nn.Module,
        streams: Sequence[Stream],
        device: torch.device,
        extras: Extras,
        bar: ProgressBar,
        folder: Path | None = None,
    ) -> None:
        if any(stream.settings.protocol == "reset" for stream in streams) and any(config.state for config in configs):
            raise ShiftplugError("the protocol reset would forget the loaded state before the first batch")
        if extras.prediction_plot is not None and not streams[0].domains[0].scoring:
            raise ShiftplugError("--prediction-plot draws masks or boxes, and this model is a classifier")
        self.model, self.streams, self.device, self.extras = model, streams, device, extras
        self.finished, self._any_hardware = RunCache(folder), folder is not None
        self._model_key = _model_key(model)
        self._read: dict[int, dict[str, Any]] = {}  # by stream
        self._made_by: dict[tuple[int, int], Any] = {}  # by config and seed
        self._previews: dict[str, dict[str, PromptPreview]] = {}  # by method and domain, from each method's first run
        self._labelled, self._wanted = set[int](), set[int]()  # hashes of frames, and counts to pick, of all methods

        records, hashes, prompts = zip(*map(self._try, configs), strict=True)
        if extras.prompt_plot is not None and not any(prompts):
            raise ShiftplugError("--prompt-plot needs a method that has a prompt")
        if self._labelled or any(self._wanted):
            self.streams = streams = [self._without_labelled(stream, bar) for stream in streams]
        self._album = None if extras.prediction_plot is None else FrameAlbum(streams[0], model)
        methods: list[Any] = list(zip(configs, method_labels(records), hashes, prompts, strict=True))
        self.runs = [Run(config, stream, *facts) for stream in streams for config, *facts in methods]

    def _try(self, config: MethodConfig) -> tuple[tuple[str, dict[str, Any]], dict[str, str], bool]:
        """Refuse a method that cannot run. Gives what names it, its hashes, and whether it has a prompt."""
        stream = self.streams[0]
        method = config.build(self.model, stream.settings.seed, self.device)
        is_ours, hashes = isinstance(method, Method), hashes_of(method)
        if self.extras.state is not None and not is_ours:
            raise ShiftplugError(f"{config.name} does not derive from shiftplug.Method, so its state cannot be saved")
        self._identify(config, stream.settings.seed, method)
        try_method(method, stream.samples)  # at which it settles its options
        require_labels(method, stream)
        self._labelled |= known_hashes(method)
        self._wanted.add(labels_wanted(method))
        record = without_paths(method.provenance) | {"hashes": hashes} | label_record(method)
        has_prompt = is_ours and "prompted" in inspect(method, next(iter(stream.samples.values())))
        return (config.name, record), hashes, has_prompt

    def _without_labelled(self, stream: Stream, bar: ProgressBar) -> Stream:
        """What any method has a label for is left out for all, so that they are compared on the same images."""
        with bar("Regenerating") as progress:
            stream.cache(progress)
        return without_labelled(stream, self._labelled, self._wanted, self.model, self.device)

    def check_predictions(self) -> list[Path]:
        """Gives the files that a run would replace, other than its own from before."""
        others = []
        for run in self.runs:
            if (file := self._predictions_file(run)) is not None:
                check_predictions(run.stream, file)
                if file.expanduser().exists() and not self._is_on_these_images(saved_provenance(file), run.stream):
                    others.append(file)
        return others

    def run_all(self, bar: ProgressBar) -> Iterator[tuple[Report, bool]]:
        """Each run's report, and whether it came from the cache."""
        width, total = max(len(run.config.name) for run in self.runs), len(self.runs)
        previewed: set[str] = set()
        for number, run in enumerate(self.runs, start=1):
            name = run.config.name
            if run.config is self.runs[0].config:
                with bar("Regenerating") as progress:
                    run.stream.cache(progress)
            preview = self.extras.prompt_plot is not None and run.has_prompt and name not in previewed
            previewed.add(name)
            must_run = preview or self.extras.state is not None or self._album_for(run) is not None
            cached = None if must_run else self.find(run)
            with bar(name.ljust(width) + (f" (run {number} of {total})" if total > 1 else "")) as progress:
                report = cached or self.evaluate(run, progress, preview=preview)
            yield replace(report, method=name), cached is not None  # as the user wrote it, with any owner

    def find(self, run: Run) -> Report | None:
        """The run's report, if it has finished on the images as they are now, and left any predictions."""
        kept: Report | None = None if self.finished.is_empty() else self.finished.find(self._key(run))
        if kept is None or not self._is_on_these_images(kept.provenance, run.stream):
            return None
        return kept if self.extras.predictions is None or has_predictions(kept, self.extras.predictions) else None

    def keep(self, run: Run, report: Report) -> None:
        self.finished.keep(self._key(run), report)

    def evaluate(self, run: Run, progress: Progress, *, preview: bool = False) -> Report:
        release_memory()  # the last method's
        method = run.config.build(self.model, run.stream.settings.seed, self.device)
        self._identify(run.config, run.stream.settings.seed, method)
        prompts = self._previews.setdefault(run.label, {}) if preview else None
        pictures = RunPictures(run.label, method, prompts, self._album_for(run))
        report = run_stream(method, run.stream, progress, pictures, self._predictions_file(run), run.hashes)
        self.keep(run, report)
        if self.extras.state is not None:
            method.save(self.extras.state)
        return report

    def save_pictures(self, caption: str) -> None:
        if self.extras.prompt_plot is not None:
            save_prompt_plot(self._previews, caption, self.extras.prompt_plot)
        if self._album is not None and self.extras.prediction_plot is not None:
            save_prediction_plot(self._album.frames, caption, self.extras.prediction_plot)

    def data(self, stream: Stream) -> dict[str, Any]:
        """The records of the stream's images as they are now. It takes a reading of them all."""
        if id(stream) not in self._read:
            stream.cache(no_progress)
            self._read[id(stream)] = without_paths(read_through(stream))
        return self._read[id(stream)]

    def _album_for(self, run: Run) -> FrameAlbum | None:
        return self._album if run.stream is self.streams[0] else None

    def _is_on_these_images(self, provenance: Mapping[str, Any], stream: Stream) -> bool:
        return all(provenance.get(name) == record for name, record in self.data(stream).items())

    def _identify(self, config: MethodConfig, seed: int, method: Method | None = None) -> Any:
        """What the method is before its first batch, at which it may settle its options."""
        if (id(config), seed) not in self._made_by:
            method = config.build(self.model, seed, self.device) if method is None else method
            self._made_by[id(config), seed] = without_paths([method.provenance, state_hash(method)])
        return self._made_by[id(config), seed]

    def _key(self, run: Run) -> Any:
        """All that a run depends on, but for its pixels."""
        stream = run.stream
        domains = [*stream.domains, *(stream.clean.domains if stream.clean else ())]
        data = [[domain.name, without_paths(domain.data.origin), domain.set_sha256] for domain in domains]
        data += [[picked_digest(stream)]] if stream.picked else []
        scored = stream.outputs and stream.outputs.present.tolist()
        machine = surroundings(stream, self.device)
        machine = machine["versions"] if self._any_hardware else machine
        method = self._identify(run.config, stream.settings.seed), run.hashes
        return [method, self._model_key, stream.record(), data, scored, machine, [each.name for each in fields(Report)]]

    def _predictions_file(self, run: Run) -> Path | None:
        if self.extras.predictions is None:
            return None
        name, digest = re.sub(r"[^\w-]", "_", run.config.name), key_digest(self._key(run))[:8]
        return (
            self.extras.predictions
            / f"{name}_{run.stream.settings.protocol}_seed{run.stream.settings.seed}_{digest}.npz"
        )


def _model_key(model: nn.Module) -> str:
    """The model's code may have read its floats, and the buffers that it does not save, from any file."""
    floats = [value for layer in model.modules() for value in vars(layer).values() if isinstance(value, float)]
    return key_digest([model_fingerprint(model), floats, content_fingerprint(list(model.buffers()))])
