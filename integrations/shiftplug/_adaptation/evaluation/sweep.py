"""Many runs on one model. All of them are checked before the first one starts, and one method is held at a time."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import compress, product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shiftplug._adaptation.evaluation.class_subset import KeepClasses
from shiftplug._adaptation.evaluation.online import play, read_through, surroundings
from shiftplug._adaptation.evaluation.peak_memory import release_memory
from shiftplug._adaptation.evaluation.predictions import check_predictions, has_predictions, saved_provenance
from shiftplug._adaptation.evaluation.previews import FrameAlbum, preview_prompt
from shiftplug._adaptation.evaluation.protocols import Segment
from shiftplug._adaptation.evaluation.record import hashes_of, state_hash
from shiftplug._adaptation.evaluation.stream import Stream, inspect, open_stream, try_method
from shiftplug._adaptation.method import Method, adapt
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.fingerprints import content_fingerprint, key_digest
from shiftplug._core.paths import without_paths
from shiftplug._core.runtime import Progress, ProgressBar, no_progress
from shiftplug._data.annotations import MappingLike
from shiftplug._data.image_set import ImageSet
from shiftplug._models.fingerprint import model_fingerprint
from shiftplug._reports.labels import method_labels
from shiftplug._reports.plots.image_plots import PromptPreview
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
        self.prompting: set[str] = set()  # the labels of the methods that show a prompted image
        self.savable = True
        self._read: dict[int, dict[str, Any]] = {}
        self._made_by: dict[tuple[int, int], Any] = {}  # by config and seed
        self.hashes: dict[int, dict[str, str]] = {}  # by config
        self._model_key = _model_key(model)
        self.previews: dict[str, dict[str, PromptPreview]] = {}  # by method and domain, from each method's first run
        self.album: FrameAlbum | None = None  # of the first stream, once `keep_frames` asks for it
        samples, records, prompts = self.streams[0].samples, [], []
        for config in configs:
            method = config.build(model, streams[0].seed, device)
            self.hashes[id(config)] = hashes_of(method)
            self._identify(config, streams[0].seed, method)
            try_method(method, samples)  # at which it settles its options
            records.append((config.name, without_paths(method.provenance) | {"hashes": self.hashes[id(config)]}))
            self.savable &= isinstance(method, Method)
            prompts.append(isinstance(method, Method) and "prompted" in inspect(method, next(iter(samples.values()))))
        self._labels = dict(zip(map(id, configs), method_labels(records), strict=True))
        self.prompting.update(compress(self._labels.values(), prompts))

    def keep_frames(self) -> FrameAlbum:
        """Have `run` keep each method's predictions for a frame of each domain."""
        self.album = FrameAlbum(self.streams[0], self.model)
        return self.album

    def check_predictions(self, folder: Path | None) -> list[Path]:
        """Gives the files that a run would replace, other than its own from before."""
        others = []
        for stream, config in product(self.streams if folder else (), self.configs):
            check_predictions(stream, file := Path(folder or "", self._file_name(config, stream)))
            if file.expanduser().exists() and not self._is_on_these_images(saved_provenance(file), stream):
                others.append(file)
        return others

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
        previewed: set[str] = set()
        for number, (stream, config) in enumerate(product(self.streams, self.configs), start=1):
            if config is self.configs[0]:
                with bar("Regenerating") as progress:
                    stream.cache(progress)
            label = self.label(config)
            first = previews and label in self.prompting and config.name not in previewed
            prompts = self.previews.setdefault(label, {}) if first else None
            previewed.add(config.name)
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
        if kept is None or not self._is_on_these_images(kept.provenance, stream):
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
        report = play(method, stream, progress, watcher, file, self.hashes[id(config)])
        self.keep(config, stream, report, finished)
        if save_state is not None:
            method.save(save_state)
        return report

    def label(self, config: MethodConfig) -> str:
        """Its name, and what sets it apart from the published method and from the others."""
        return self._labels[id(config)]

    def data(self, stream: Stream) -> dict[str, Any]:
        """The records of the stream's images as they are now. It takes a reading of them all."""
        if id(stream) not in self._read:
            stream.cache(no_progress)
            self._read[id(stream)] = without_paths(read_through(stream))
        return self._read[id(stream)]

    def _is_on_these_images(self, provenance: Mapping[str, Any], stream: Stream) -> bool:
        return all(provenance.get(name) == record for name, record in self.data(stream).items())

    def _identify(self, config: MethodConfig, seed: int, method: Method | None = None) -> Any:
        """What the method is before its first batch, at which it may settle its options."""
        if (id(config), seed) not in self._made_by:
            method = config.build(self.model, seed, self.device) if method is None else method
            self._made_by[id(config), seed] = without_paths([method.provenance, state_hash(method)])
        return self._made_by[id(config), seed]

    def _key(self, config: MethodConfig, stream: Stream) -> Any:
        """All that a run depends on, but for its pixels."""
        domains = [*stream.domains, *(stream.clean.domains if stream.clean else ())]
        data = [[domain.name, without_paths(domain.data.origin), domain.set_sha256] for domain in domains]
        scored = stream.outputs and stream.outputs.present.tolist()
        machine = surroundings(stream, self.device)
        machine = machine["versions"] if self.any_hardware else machine
        method = self._identify(config, stream.seed), self.hashes[id(config)]
        return [method, self._model_key, stream.record(), data, scored, machine, [each.name for each in fields(Report)]]

    def _file_name(self, config: MethodConfig, stream: Stream) -> str:
        name = re.sub(r"[^\w-]", "_", config.name)
        return f"{name}_{stream.protocol}_seed{stream.seed}_{key_digest(self._key(config, stream))[:8]}.npz"


def _model_key(model: nn.Module) -> str:
    """The model's code may have read its floats, and the buffers that it does not save, from any file."""
    floats = [value for layer in model.modules() for value in vars(layer).values() if isinstance(value, float)]
    return key_digest([model_fingerprint(model), floats, content_fingerprint(list(model.buffers()))])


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
