"""A cell is one method on one stream with one seed. Under `torchrun`, whichever process is free takes the next."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shiftplug._adaptation.evaluation.predictions import has_predictions
from shiftplug._adaptation.evaluation.stream import Stream
from shiftplug._adaptation.evaluation.sweep import MethodConfig, Sweep
from shiftplug._core.errors import ShiftplugError, describe_error
from shiftplug._core.paths import without_folders
from shiftplug._core.processes import ProcessGroup
from shiftplug._core.records import json_safe
from shiftplug._core.runtime import ProgressBar, no_progress
from shiftplug._models.classifier import describe_model
from shiftplug._reports.results import Report
from shiftplug._reports.run_cache import RunCache


@dataclass(frozen=True)
class Cell:
    label: str  # of the method
    config: MethodConfig
    name: str  # of the stream
    stream: Stream

    def __str__(self) -> str:
        return f"{self.label} on {self.name}, seed {self.stream.seed}"


class Cells:
    """`outcomes` has the report of each finished cell, or the reason why it failed, by its number."""

    def __init__(
        self,
        configs: Sequence[MethodConfig],
        model: nn.Module,
        streams: Mapping[str, Sequence[Stream]],
        device: torch.device,
        folder: Path,
        processes: ProcessGroup,
    ) -> None:
        by_seed = zip(*([(name, stream) for stream in own] for name, own in streams.items()), strict=True)
        named = [pair for pairs in by_seed for pair in pairs]
        self.sweep = Sweep(configs, model, [stream for _, stream in named], device, any_hardware=True)
        rows = {self.sweep.label(config): config for config in configs}  # two spellings of one run make one row
        self.cells = [Cell(*row, *pair) for pair, row in product(named, rows.items())]
        self.finished, self.processes = RunCache(folder), processes
        self.outcomes: dict[int, Report | str] = {}

    def find_finished(self, bar: ProgressBar) -> None:
        """Those that any process has kept."""
        for stream in self.sweep.streams:
            with bar(f"Regenerating, seed {stream.seed}") as progress:
                stream.cache(progress)
        self._require_same_plan()
        for number, cell in enumerate(self.cells):
            if (report := self.sweep.find(cell.config, cell.stream, self.finished)) is not None:
                self.outcomes[number] = report
        self._exchange()

    def run(self, bar: ProgressBar, predictions: Path | None, announce: Callable[[str], None]) -> None:
        """A method that fails does not stop the others."""
        if predictions is not None:
            self._forget_without_predictions(predictions)
        waiting = [number for number in range(len(self.cells)) if number not in self.outcomes]
        for place in self.processes.claims(len(waiting)):
            cell = self.cells[waiting[place]]
            cell.stream.cache(no_progress)
            try:
                with bar(title := f"{cell} ({place + 1} of {len(waiting)})") as progress:
                    report = self.sweep.play(cell.config, cell.stream, progress, self.finished, predictions=predictions)
            except Exception as error:
                self.outcomes[waiting[place]] = describe_error(error)
                announce(f"{title} failed: {describe_error(error)}")
            else:
                self.outcomes[waiting[place]] = report
        self._exchange()

    def _forget_without_predictions(self, folder: Path) -> None:
        """Under `torchrun`, a file may be on any machine."""
        own = [
            number
            for number, report in self.outcomes.items()
            if isinstance(report, Report) and has_predictions(report, folder)
        ]
        saved = {number for numbers in self._from_each(own) for number in numbers}
        self.outcomes = {number: outcome for number, outcome in self.outcomes.items() if number in saved}

    def _from_each(self, own: Any) -> list[Any]:
        return list(map(json.loads, self.processes.gathered(json.dumps(json_safe(own)).encode())))

    def _require_same_plan(self) -> None:
        if self.processes.size == 1:
            return
        read = [self.sweep.data(stream)["data"].values() for stream in self.sweep.streams]
        plan = {
            "methods, options, streams or seeds": [[str(cell), cell.stream.record()] for cell in self.cells],
            "code, or files that options name": list(self.sweep.hashes.values()),
            "weights": describe_model(self.sweep.model)["sha256"],
            "images": [[origin["sha256"] for origin in origins] for origins in read],
        }
        first, *others = self._from_each(plan)
        if differing := [name for name in first if any(other[name] != first[name] for other in others)]:
            raise ShiftplugError(f"the processes have different {differing[0]}; give each the same command and files")

    def _exchange(self) -> None:
        """Afterwards every process has all the outcomes, and the first has kept them."""
        own = {number: each if isinstance(each, str) else asdict(each) for number, each in self.outcomes.items()}
        for outcomes in self._from_each(own):
            for key, item in outcomes.items():
                if (number := int(key)) not in self.outcomes:
                    self.outcomes[number] = outcome = item if isinstance(item, str) else Report(**item)
                    if self.processes.rank == 0 and isinstance(outcome, Report):
                        self.sweep.keep(self.cells[number].config, self.cells[number].stream, outcome, self.finished)

    def failures(self) -> dict[str, str]:
        """The first of each method that has any."""
        failed = (
            (number, each) for number, each in sorted(self.outcomes.items(), reverse=True) if isinstance(each, str)
        )
        return {
            self.cells[number].label: f"{self.cells[number]}: {without_folders(reason)}" for number, reason in failed
        }

    def reports(self) -> dict[str, dict[str, list[Report]]]:
        """By method and stream, a report for each seed that finished."""
        found: dict[str, dict[str, list[Report]]] = {}
        for number, cell in enumerate(self.cells):
            if isinstance(report := self.outcomes[number], Report):
                found.setdefault(cell.label, {}).setdefault(cell.name, []).append(
                    replace(report, method=cell.config.name)
                )
        return found
