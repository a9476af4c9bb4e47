"""Many runs on one model. All of them are checked before the first one starts, and one method is held at a time."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shiftplug._adaptation.evaluation.domains import load_domains
from shiftplug._adaptation.evaluation.labelled import (
    known_hashes,
    label_record,
    labels_wanted,
    picked_digest,
    without_labelled,
)
from shiftplug._adaptation.evaluation.online import (
    check_predictions,
    hashes_of,
    read_through,
    run_stream,
    saved_provenance,
    state_hash,
    surroundings,
)
from shiftplug._adaptation.evaluation.peak_memory import release_memory
from shiftplug._adaptation.evaluation.protocols import Frame, Segment
from shiftplug._adaptation.evaluation.stream import OWN_PROTOCOL, Stream, StreamSettings
from shiftplug._adaptation.inference import MethodConfig, device_of, inspect, try_method
from shiftplug._adaptation.method import Method, require_labels
from shiftplug._adaptation.model_copy import output_form
from shiftplug._core.errors import ShiftplugError, Unsuitable, describe_error, short_list
from shiftplug._core.fingerprints import content_fingerprint, key_digest
from shiftplug._core.paths import without_paths
from shiftplug._core.runtime import Progress, ProgressBar
from shiftplug._data.class_lists import IGNORED
from shiftplug._data.image_set import ImageSet
from shiftplug._models.classifier import Classifier, model_fingerprint
from shiftplug._models.tasks import CLASSIFICATION
from shiftplug._reports import plots
from shiftplug._reports.comparison import method_labels, part_of
from shiftplug._reports.results import Report, RunCache

Domains = Mapping[str, ImageSet]
Say = Callable[[str], None]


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
    axes: Mapping[str, Sequence[Any]], seeds: Sequence[int], **shared: Any
) -> Iterator[tuple[int | None, StreamSettings]]:
    """The severity and the settings of each stream, once. `axes` has the values of some, with None for a default."""
    protocols, seen = axes["protocol"], set()
    for values in product(*map(dict.fromkeys, axes.values())):
        own = shared | dict(zip(axes, values, strict=True))
        # A setting goes only to its own protocol. If that is absent, it goes to all, and is refused.
        own |= {name: None for name, owner in OWN_PROTOCOL.items() if owner in protocols and owner != own["protocol"]}
        own["shuffle"] &= own["protocol"] != "video" or len(protocols) == 1
        if (key := tuple(own[name] for name in axes)) not in seen:
            seen.add(key)
            severity = own.pop("severity")
            yield from ((severity, StreamSettings(**own, seed=seed)) for seed in seeds)


@dataclass(frozen=True)
class Extras:
    """Where a sweep writes what it gives beside its reports."""

    predictions: Path | None = None
    state: Path | None = None
    prompt_plot: Path | None = None
    prediction_plot: Path | None = None


class TriedMethod:
    """Refuses a method that cannot run on `stream`, and keeps what a sweep must know of one that can."""

    def __init__(self, config: MethodConfig, model: nn.Module, stream: Stream, device: torch.device) -> None:
        method = config.build(model, 0, device)  # so that a run has the same key, whichever seed comes first
        self.config, self.hashes, self.can_save = config, hashes_of(method), isinstance(method, Method)
        self.identity = without_paths([method.provenance, state_hash(method)]), self.hashes
        try_method(method, stream.samples)  # at which it settles its options
        sample = next(iter(stream.samples.values()))
        if not labels_wanted(method):
            require_labels(method, sample)
        self.known_hashes, self.labels_wanted = known_hashes(method), labels_wanted(method)
        self.record = without_paths(method.provenance) | {"hashes": self.hashes} | label_record(method)
        self.has_prompt = self.can_save and "prompted" in inspect(method, sample)


class Run(NamedTuple):
    """One method on one stream."""

    label: str  # the method's name, and what sets it apart from the published method and from the others
    method: TriedMethod
    stream: Stream
    record: Mapping[str, Any] = {}  # for its provenance


class Sweep:
    """Evaluates every method on every stream. A run that finished in `folder` counts whatever hardware it ran on."""

    def __init__(
        self,
        configs: Sequence[MethodConfig],
        model: Classifier,
        streams: Sequence[Stream],
        device: torch.device,
        extras: Extras,
        bar: ProgressBar,
        folder: Path | None = None,
        skip: Say | None = None,
    ) -> None:
        """With `skip`, a method that cannot run is left out, unless it was given options and so is meant to run."""
        if any(stream.settings.protocol == "reset" for stream in streams) and any(config.state for config in configs):
            raise ShiftplugError("the protocol reset would forget the loaded state before the first batch")
        if extras.prediction_plot is not None and not streams[0].domains[0].scoring:
            raise ShiftplugError("--prediction-plot draws masks or boxes, and this model is a classifier")
        self.model, self.device, self.extras, self._model_key = model, device, extras, _model_key(model)
        self.finished, self._any_hardware = RunCache(folder), folder is not None
        self.data = cache(read_through)  # the records of a stream's images as they are now

        self.methods = methods = list[TriedMethod]()
        for config in configs:
            try:
                methods.append(TriedMethod(config, model, streams[0], device))
            except Exception as error:
                if skip is None or (config.options and not isinstance(error, Unsuitable)):
                    raise
                skip(f"Left out {config.name}: {describe_error(error)}")
        if extras.state is not None and (names := [each.config.name for each in methods if not each.can_save]):
            raise ShiftplugError(f"{names[0]} does not derive from shiftplug.Method, so its state cannot be saved")
        if extras.prompt_plot is not None and not any(each.has_prompt for each in methods):
            raise ShiftplugError("--prompt-plot needs a method that has a prompt")

        # What any method has a label for is left out for all, so that they are compared on the same images.
        known = {frame for each in methods for frame in each.known_hashes}
        wanted = {each.labels_wanted for each in methods}
        with bar("Regenerating") as progress:
            self.streams = [without_labelled(stream, known, wanted, model, device, progress) for stream in streams]
        named = list(zip(method_labels([(each.config.name, each.record) for each in methods]), methods, strict=True))
        self.runs = [Run(label, method, stream) for stream in self.streams for label, method in named]

        prompting: dict[str, str] = {}  # the first label of each method whose prompt is drawn
        for label, method in named:
            if method.has_prompt and extras.prompt_plot is not None:
                prompting.setdefault(method.config.name, label)
        self.pictures = Pictures(self.streams[0], model, prompting.values(), extras.prediction_plot is not None)

    def keep_part(self, part: int, parts: int) -> None:
        """Leave the other runs to other commands. Each report then records its place in the whole sweep."""
        whole = key_digest([self._key(run, any_hardware=True) for run in self.runs])
        record = {"sha256": whole, "runs": len(self.runs), "parts": parts}
        own = (place for place in range(len(self.runs)) if part_of(place, record) == part)
        self.runs = [self.runs[place]._replace(record={"sweep": record | {"run": place}}) for place in own]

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
        width, total = max(len(run.method.config.name) for run in self.runs), len(self.runs)
        for number, run in enumerate(self.runs, start=1):
            with bar("Regenerating") as progress:
                run.stream.cache(progress)
            name, cached = run.method.config.name, self.find(run)
            with bar(name.ljust(width) + (f" (run {number} of {total})" if total > 1 else "")) as progress:
                report = cached or self.evaluate(run, progress)
            yield replace(report, provenance={**report.provenance, **run.record}), cached is not None

    def find(self, run: Run) -> Report | None:
        """The run's report, if it has finished on the images as they are now, and nothing else is wanted of it."""
        if self.finished.is_empty() or self.extras.state is not None or self._is_drawn(run):
            return None
        kept: Report | None = self.finished.find(self._key(run))
        if kept is None or not self._is_on_these_images(kept.provenance, run.stream):
            return None
        file = self._predictions_file(run)
        if file is not None and saved_provenance(file) | {"predictions": file.name} != kept.provenance:
            return None
        return replace(kept, method=run.method.config.name)  # as the user wrote it, with any owner

    def keep(self, run: Run, report: Report) -> None:
        self.finished.keep(self._key(run), report)

    def evaluate(self, run: Run, progress: Progress) -> Report:
        release_memory()  # the last method's
        method = run.method.config.build(self.model, run.stream.settings.seed, self.device)
        watcher = partial(self.pictures.watch, run.label, method) if self._is_drawn(run) else None
        report = run_stream(method, run.stream, progress, watcher, self._predictions_file(run), run.method.hashes)
        self.keep(run, report)
        if self.extras.state is not None:
            method.save(self.extras.state)
        return replace(report, method=run.method.config.name)

    def save_pictures(self, caption: str) -> None:
        if self.extras.prompt_plot is not None:
            plots.save_prompt_plot(self.pictures.prompts, caption, self.extras.prompt_plot)
        if self.extras.prediction_plot is not None:
            plots.save_prediction_plot(self.pictures.frames, caption, self.extras.prediction_plot)

    def _is_drawn(self, run: Run) -> bool:
        return run.stream is self.streams[0] and (self.pictures.of_frames or run.label in self.pictures.prompts)

    def _is_on_these_images(self, provenance: Mapping[str, Any], stream: Stream) -> bool:
        return all(provenance.get(name) == record for name, record in self.data(stream).items())

    def _key(self, run: Run, *, any_hardware: bool = False) -> Any:
        """All that a run depends on, but for its pixels."""
        stream = run.stream
        domains = [*stream.domains, *(stream.clean.domains if stream.clean else ())]
        data = [[domain.name, without_paths(domain.data.origin), domain.set_sha256] for domain in domains]
        data += [[picked_digest(stream)]] if stream.picked else []
        scored = stream.outputs and stream.outputs.present.tolist()
        machine = surroundings(stream, self.device)
        machine = machine["versions"] if any_hardware or self._any_hardware else machine
        figures = [each.name for each in fields(Report)]
        return [run.method.identity, self._model_key, stream.record(), data, scored, machine, figures]

    def _predictions_file(self, run: Run) -> Path | None:
        if self.extras.predictions is None:
            return None
        name, settings = re.sub(r"[^\w-]", "_", run.method.config.name), run.stream.settings
        digest = key_digest(self._key(run))[:8]
        return self.extras.predictions / f"{name}_{settings.protocol}_seed{settings.seed}_{digest}.npz"


def _model_key(model: nn.Module) -> str:
    """The model's code may have read its floats, and the buffers that it does not save, from any file."""
    floats = [value for layer in model.modules() for value in vars(layer).values() if isinstance(value, float)]
    return key_digest([model_fingerprint(model), floats, content_fingerprint(list(model.buffers()))])


def preview_prompt(method: Method, images: Tensor) -> plots.PromptPreview:
    """Of a batch's first image. The backbone sees the whole batch, since it may use its statistics."""
    details = method.inspect(images)
    prompted, summary = details["prompted"], details.get("summary", "")
    pair = torch.stack([images[0].float().cpu(), prompted[0].float().cpu()])
    if method.model.task not in (None, CLASSIFICATION):
        return plots.PromptPreview(plots.shrunk(pair), None, summary)
    with torch.no_grad():
        logits = [method.model(images.to(prompted))[0], output_form(method).to_logits(method.predict(images))[0]]
    return plots.PromptPreview(pair, torch.stack(logits).float().softmax(dim=1).cpu(), summary, method.model.classes)


class Pictures:
    """Of the runs on one stream: the prompts of those that have `labels`, and if asked, a frame of each domain."""

    def __init__(self, stream: Stream, model: nn.Module, labels: Iterable[str], of_frames: bool) -> None:
        self.stream, self.model, self.of_frames = stream, model, of_frames
        self.prompts: dict[str, dict[str, plots.PromptPreview]] = {label: {} for label in labels}  # and then by domain
        self.frames: dict[str, plots.FramePreview] = {}

    def watch(self, label: str, method: Method, segment: Segment, at: Frame, images: Tensor) -> Callable[[Any], None]:
        """With its first two arguments, a `Watcher`."""
        if label in self.prompts:
            self.prompts[label][segment.name] = preview_prompt(method, images.to(device_of(method)))
        if not self.of_frames or (at[0].name not in self.frames and len(self.frames) == plots.MOST_DOMAINS):
            return lambda _: None
        prompted = inspect(method, images).get("prompted")
        small = None if prompted is None else plots.shrunk(prompted[0])
        return partial(self._add_frame, label, method, at, images, small)

    def _add_frame(self, label: str, method: Method, at: Frame, images: Tensor, prompted: Any, output: Any) -> None:
        domain, row = at
        scoring: Any = domain.scoring
        target, names, image = domain.target(row), scoring.class_map.names, plots.shrunk(images[0])

        def scored(label: str, output: Any) -> plots.Panel:
            found = scoring.prediction(output[0], images.shape[2:], target)
            (metric, figure), *_ = scoring.figures([scoring.tally(found, target)]).overall.items()
            return plots.Panel(label + ("" if figure is None else f": {metric} {figure:.1f}"), image, found)

        if domain.name not in self.frames:
            truth = target.where(target >= min(names), IGNORED) if isinstance(target, Tensor) else target
            with torch.no_grad():
                source = scored("source", self.stream.output(method, images[:1], instead=self.model))
            shown = plots.Panel("truth", image, truth)
            self.frames[domain.name] = plots.FramePreview(shown, names, {"source": [source]})
        under_prompt = [] if prompted is None else [plots.Panel(f"{label}: prompted", prompted)]
        self.frames[domain.name].methods[label] = [*under_prompt, scored(label, output)]
