"""Many runs on one model. All of them are checked before the first one starts, and one method is held at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shiftplug._errors import ShiftplugError
from shiftplug._method import Method, adapt
from shiftplug._records import environment, fingerprint, plain
from shiftplug._runtime import Progress
from shiftplug.data._sets import ImageSet
from shiftplug.evaluation._journal import Journal, made_of
from shiftplug.evaluation._memory import release_memory
from shiftplug.evaluation._online import play, read_through
from shiftplug.evaluation._plots import Glimpse, glimpse
from shiftplug.evaluation._results import Report
from shiftplug.evaluation._stream import Stream, inspect, open_stream, try_on

Bar = Callable[[str], AbstractContextManager[Progress]]  # shows the progress of the work that it is told of


@dataclass(frozen=True)
class Contender:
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

    def __len__(self) -> int:
        return len(self.protocols) * len(self.severities) * len(self.batch_sizes) * len(self.views) * len(self.seeds)


class Sweep:
    """Plays every stream to every contender. `load` gives the domains at a severity and a seed."""

    def __init__(
        self,
        contenders: Sequence[Contender],
        model: nn.Module,
        load: Callable[[int | None, int], Mapping[str, ImageSet]],
        conditions: Conditions,
        device: torch.device,
    ) -> None:
        c = conditions
        if "reset" in c.protocols and any(contender.state for contender in contenders):
            raise ShiftplugError("the protocol reset would forget the loaded state before the first batch")
        self.contenders, self.model, self.device = contenders, model, device
        self.streams: list[Stream] = []
        source = Method(model).to(device)
        for level, protocol, size, views, seed in product(c.severities, c.protocols, c.batch_sizes, c.views, c.seeds):
            rounds = c.rounds if protocol == "recurring" or "recurring" not in c.protocols else None
            settings: dict[str, Any] = {"rounds": rounds, "batch_size": size, "limit": c.limit, "views": views}
            self.streams.append(open_stream(source, load(level, seed), protocol=protocol, seed=seed, **settings))

        self.prompting: set[str] = set()  # the names of the methods that show a prompted image
        self.savable = True
        self._read: dict[int, Any] = {}
        self.glimpses: dict[str, dict[str, Glimpse]] = {}  # by method and domain, from each method's first run
        samples = self.streams[0].samples
        for contender in contenders:
            method = contender.build(model, c.seeds[0], device)
            try_on(method, samples)
            self.savable &= isinstance(method, Method)
            if isinstance(method, Method) and "prompted" in inspect(method, next(iter(samples.values()))):
                self.prompting.add(contender.name)

    def run(
        self, bar: Bar, journal: Journal, *, glimpses: bool = False, save_state: Path | None = None
    ) -> Iterator[tuple[Report, bool]]:
        """Each run's report, and whether it came from the journal."""
        runs, width = len(self.streams) * len(self.contenders), max(len(each.name) for each in self.contenders)
        for number, (stream, contender) in enumerate(product(self.streams, self.contenders), start=1):
            if contender is self.contenders[0]:
                with bar("Regenerating") as progress:
                    stream.cache(progress)
            with bar(contender.name.ljust(width) + (f" (run {number} of {runs})" if runs > 1 else "")) as progress:
                report, kept = self._play(contender, stream, progress, journal, glimpses, save_state)
            yield replace(report, method=contender.name), kept  # as spelt, with any owner

    def _play(
        self,
        contender: Contender,
        stream: Stream,
        progress: Progress,
        journal: Journal,
        glimpses: bool,
        save_state: Path | None,
    ) -> tuple[Report, bool]:
        release_memory()  # the last method's
        method, name = contender.build(self.model, stream.seed, self.device), contender.name

        def watch(domain: str, images: Tensor) -> None:
            self.glimpses.setdefault(name, {})[domain] = glimpse(method, images)

        watched = glimpses and name in self.prompting and name not in self.glimpses
        state = fingerprint(value for value in method.state_dict().values() if isinstance(value, Tensor))
        data = [[domain.name, domain.data.origin] for domain in stream.domains]
        # A copy, since a method may settle its options at the first batch.
        key = plain([method.provenance, state, made_of(method), stream.record(), data, environment(self.device)])
        kept = None if watched or save_state is not None else journal.find(key)
        if kept is not None and kept.provenance["data"] == self._data(stream):
            return kept, True
        report = play(method, stream, progress, watch if watched else None)
        journal.keep(key, report)
        if save_state is not None:
            method.save(save_state)
        return report, False

    def _data(self, stream: Stream) -> Any:
        """The record of the stream's images as they are now. It takes a reading of them all."""
        if id(stream) not in self._read:
            self._read[id(stream)] = read_through(stream)
        return self._read[id(stream)]
