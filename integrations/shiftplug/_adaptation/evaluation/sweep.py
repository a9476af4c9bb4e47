"""Many runs on one model. All of them are checked before the first one starts, and one method is held at a time."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shiftplug._adaptation.evaluation.class_subset import KeepClasses
from shiftplug._adaptation.evaluation.counting.peak_memory import release_memory
from shiftplug._adaptation.evaluation.online import play, read_through, surroundings
from shiftplug._adaptation.evaluation.predictions import check_predictions, has_predictions
from shiftplug._adaptation.evaluation.previews import FrameAlbum, preview_prompt
from shiftplug._adaptation.evaluation.segments import Segment
from shiftplug._adaptation.evaluation.stream import Stream, inspect, open_stream, try_method
from shiftplug._adaptation.method import Method, adapt
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.fingerprints import code_fingerprint, key_digest
from shiftplug._core.paths import short_path
from shiftplug._core.plugins.registry import registry
from shiftplug._core.records import fingerprint, json_safe
from shiftplug._core.runtime import Progress, ProgressBar, no_progress
from shiftplug._data.annotations import MappingLike
from shiftplug._data.image_set import ImageSet
from shiftplug._reports.plots.prompt_plot import PromptPreview
from shiftplug._reports.results import Report
from shiftplug._reports.run_cache import RunCache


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


@dataclass(frozen=True, kw_only=True)
class Conditions:
    """Each combination is a stream."""

    protocols: Sequence[str]
    rounds: int | None
    severities: Sequence[int | None]
    batch_sizes: Sequence[int | None]
    views: Sequence[int]
    seeds: Sequence[int]
    limit: int | None
    keep_classes: KeepClasses | None = None
    score_on: str | None = None
    class_map: MappingLike | None = None
    concentrations: Sequence[float | None] = (None,)
    shuffle: bool = False
    shuffle_domains: bool = False

    def __len__(self) -> int:
        return len(self._orders()) * len(self.severities) * len(self.batch_sizes) * len(self.views) * len(self.seeds)

    def _orders(self) -> list[dict[str, Any]]:
        """Each protocol, with the settings that it takes. One that no protocol takes goes to all, and is refused."""

        def takes(protocol: str, only: str) -> bool:
            return protocol == only or only not in self.protocols

        return [
            {
                "protocol": protocol,
                "rounds": self.rounds if takes(protocol, "recurring") else None,
                "concentration": concentration,
                "shuffle": self.shuffle and (protocol != "video" or len(self.protocols) == 1),
            }
            for protocol in self.protocols
            for concentration in (self.concentrations if takes(protocol, "dirichlet") else [None])
        ]

    def open(
        self,
        model: nn.Module,
        load: Callable[[int | None, int], Mapping[str, ImageSet]],
        clean: ImageSet | None,
        device: torch.device,
    ) -> list[Stream]:
        """`load` gives the domains at a severity and a seed."""
        source = Method(model).to(device)
        shared = ("limit", "keep_classes", "score_on", "class_map", "shuffle_domains")
        settings: dict[str, Any] = {name: getattr(self, name) for name in shared} | {"clean": clean}
        return [
            open_stream(source, load(level, seed), batch_size=size, views=views, seed=seed, **order, **settings)
            for level, order, size, views, seed in product(
                self.severities, self._orders(), self.batch_sizes, self.views, self.seeds
            )
        ]


class Sweep:
    """Plays every stream to every method. With `any_hardware`, a finished run counts whatever it ran on."""

    def __init__(
        self,
        configs: Sequence[MethodConfig],
        model: nn.Module,
        streams: Sequence[Stream],
        device: torch.device,
        *,
        any_hardware: bool = False,
    ) -> None:
        if any(stream.protocol == "reset" for stream in streams) and any(config.state for config in configs):
            raise ShiftplugError("the protocol reset would forget the loaded state before the first batch")
        self.configs, self.model, self.streams, self.device = configs, model, streams, device
        self.any_hardware = any_hardware
        self.prompting: set[str] = set()  # the names of the methods that show a prompted image
        self.savable = True
        self._read: dict[int, dict[str, Any]] = {}
        self._made_by: dict[tuple[int, int], Any] = {}  # by config and seed
        self.previews: dict[str, dict[str, PromptPreview]] = {}  # by method and domain, from each method's first run
        self.album: FrameAlbum | None = None  # of the first stream, once `keep_frames` asks for it
        samples = self.streams[0].samples
        for config in configs:
            method = config.build(model, streams[0].seed, device)
            self._identify(config, streams[0].seed, method)
            try_method(method, samples)
            self.savable &= isinstance(method, Method)
            if isinstance(method, Method) and "prompted" in inspect(method, next(iter(samples.values()))):
                self.prompting.add(config.name)

    def keep_frames(self) -> FrameAlbum:
        """Have `run` keep each method's predictions for a frame of each domain."""
        self.album = FrameAlbum(self.streams[0], self.model)
        return self.album

    def check_predictions(self, folder: Path | None) -> None:
        if folder is not None:
            for stream in self.streams:
                check_predictions(stream, folder / "predictions.npz")

    def run(
        self,
        bar: ProgressBar,
        finished: RunCache,
        *,
        previews: bool = False,
        save_state: Path | None = None,
        predictions: Path | None = None,
    ) -> Iterator[tuple[Report, bool]]:
        """Each run's report, and whether it came from the cache."""
        runs, width = len(self.streams) * len(self.configs), max(len(each.name) for each in self.configs)
        for number, (stream, config) in enumerate(product(self.streams, self.configs), start=1):
            if config is self.configs[0]:
                with bar("Regenerating") as progress:
                    stream.cache(progress)
            first = previews and config.name in self.prompting and config.name not in self.previews
            prompts = self.previews.setdefault(config.name, {}) if first else None
            leaves_more = first or save_state is not None or (self.album is not None and stream is self.streams[0])
            kept = None if leaves_more else self.find(config, stream, finished, predictions)
            with bar(config.name.ljust(width) + (f" (run {number} of {runs})" if runs > 1 else "")) as progress:
                report = kept or self.play(config, stream, progress, finished, prompts, save_state, predictions)
            yield replace(report, method=config.name), kept is not None  # as the user wrote it, with any owner

    def find(
        self, config: MethodConfig, stream: Stream, finished: RunCache, predictions: Path | None = None
    ) -> Report | None:
        """The run's report, if it has finished on the images as they are now, and left any predictions."""
        kept: Report | None = None if finished.is_empty() else finished.find(self._key(config, stream))
        if kept is None or any(kept.provenance.get(name) != record for name, record in self.data(stream).items()):
            return None
        return kept if predictions is None or has_predictions(kept, predictions) else None

    def keep(self, config: MethodConfig, stream: Stream, report: Report, finished: RunCache) -> None:
        finished.keep(self._key(config, stream), report)

    def play(
        self,
        config: MethodConfig,
        stream: Stream,
        progress: Progress,
        finished: RunCache,
        prompts: dict[str, PromptPreview] | None = None,
        save_state: Path | None = None,
        predictions: Path | None = None,
    ) -> Report:
        release_memory()  # the last method's
        method = config.build(self.model, stream.seed, self.device)
        self._identify(config, stream.seed, method)
        watcher = _Photographer(self.label(config), method, prompts, self.album if stream is self.streams[0] else None)
        file = None if predictions is None else predictions / self._file_name(config, stream)
        report = play(method, stream, progress, watcher, file)
        self.keep(config, stream, report, finished)
        if save_state is not None:
            method.save(save_state)
        return report

    def label(self, config: MethodConfig) -> str:
        """Its name, and the options that set it apart."""
        others = [each.options for each in self.configs if each.name == config.name]
        own = {key: value for key, value in config.options.items() if any(each.get(key) != value for each in others)}
        short = {key: short_path(str(value)) for key, value in own.items()}
        is_clear = all(len({short_path(str(each.get(key))) for each in others}) > 1 for key in own)
        return " ".join([config.name, *(f"{key}={value}" for key, value in (short if is_clear else own).items())])

    def data(self, stream: Stream) -> dict[str, Any]:
        """The records of the stream's images as they are now. It takes a reading of them all."""
        if id(stream) not in self._read:
            stream.cache(no_progress)
            self._read[id(stream)] = read_through(stream)
        return self._read[id(stream)]

    def _identify(self, config: MethodConfig, seed: int, method: Method | None = None) -> Any:
        """What the method is before its first batch, at which it may settle its options."""
        if (id(config), seed) not in self._made_by:
            method = config.build(self.model, seed, self.device) if method is None else method
            state = fingerprint(value for value in method.state_dict().values() if isinstance(value, Tensor))
            code = code_fingerprint(method, registry().select("method", config.name))
            self._made_by[id(config), seed] = json_safe([method.provenance, state, code])
        return self._made_by[id(config), seed]

    def _key(self, config: MethodConfig, stream: Stream) -> Any:
        """All that a run depends on, but for its pixels."""
        domains = [*stream.domains, *(stream.clean.domains if stream.clean else ())]
        data = [[domain.name, domain.data.origin] for domain in domains]
        measured = [each.name for each in fields(Report)]  # a run that was kept with fewer figures is repeated
        machine = surroundings(stream, self.device)
        machine = machine["versions"] if self.any_hardware else machine
        return [self._identify(config, stream.seed), stream.record(), data, machine, measured]

    def _file_name(self, config: MethodConfig, stream: Stream) -> str:
        name = re.sub(r"[^\w-]", "_", config.name)
        return f"{name}_{stream.protocol}_seed{stream.seed}_{key_digest(self._key(config, stream))[:8]}.npz"


@dataclass(frozen=True)
class _Photographer:
    """Watches one run, and adds to the pictures that are wanted of it."""

    label: str
    method: Method
    prompts: dict[str, PromptPreview] | None
    album: FrameAlbum | None

    def before(self, segment: Segment, images: Tensor) -> None:
        if self.prompts is not None:
            self.prompts[segment.name] = preview_prompt(self.method, images)
        if self.album is not None:
            self.album.note_prompt(self.method, images)

    def after(self, segment: Segment, place: int, images: Tensor, answer: Any) -> None:
        if self.album is not None:
            self.album.add(self.label, self.method, *segment.image(place), images, answer)
