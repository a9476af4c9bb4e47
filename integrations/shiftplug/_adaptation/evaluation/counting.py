"""Counts a run's errors, calibration and metrics as its batches come."""

import hashlib
import statistics
from abc import ABC, abstractmethod
from collections import Counter as Tally
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shiftplug._adaptation.evaluation.metrics import Figures, Scoring, target_of
from shiftplug._adaptation.evaluation.protocols import Segment, StreamDomain
from shiftplug._adaptation.evaluation.stream import Stream, inspect
from shiftplug._adaptation.method import Method
from shiftplug._core.provenance import DataOrigin
from shiftplug._data.image_set import as_float
from shiftplug._reports.records import mean_of_known
from shiftplug._reports.versus_source import BLOCKS

# What the counting of every task shares.


_READ_AHEAD = 2**21  # values, in whole batches: a read has a fixed cost, which a small batch would feel


class Counter(ABC):
    """Reads the images, and keeps the labels on this side."""

    def __init__(self, stream: Stream) -> None:
        self.stream, self.batch_size = stream, stream.batch_size
        values = self.batch_size * max(sample.numel() for sample in stream.samples.values())
        self.block = self.batch_size * (1 if stream.scorings else max(_READ_AHEAD // values, 1))  # frames may differ
        self.digests = {domain.name: hashlib.sha256() for domain in stream.domains}
        self.played: Tally[str] = Tally()
        self.batch_errors: list[float | None] = []
        self.starts: list[list[str | int]] = []

    def start(self, segment: Segment) -> None:
        for name, image in segment.starts or [(segment.name, 0)]:
            self.starts.append([name, len(self.batch_errors) + image // self.batch_size])
        for domain, count in zip(segment.domains, segment.owners.bincount().tolist(), strict=True):
            self.played[domain.name] += count

    def batches(self, segment: Segment) -> Iterator[Tensor]:
        for start in range(0, len(segment.rows), self.block):
            owners, rows = (each[start : start + self.block] for each in (segment.owners, segment.rows))
            if len(segment.domains) == 1:
                images = self._read(segment.domains[0], rows)
            else:
                parts = [
                    self._read(segment.domains[owner], rows[owners == owner]) for owner in owners.unique().tolist()
                ]
                images = torch.cat(parts)[owners.argsort(stable=True).argsort()]
            yield from images.split(self.batch_size)

    def _read(self, domain: StreamDomain, rows: Tensor) -> Tensor:
        images = domain.data.read(rows).contiguous()
        self.digests[domain.name].update(images.numpy().data)
        return as_float(images)

    @abstractmethod
    def count(self, segment: Segment, images: Tensor, answer: Any) -> None:
        """Score the answer to the next batch. With None for an answer, only its labels are read, for the record."""

    @abstractmethod
    def finish(self, segment: Segment) -> None:
        """After its last batch."""

    @abstractmethod
    def figures(self) -> dict[str, Any]:
        """The fields of a `Report` that depend on the task."""

    def record(self) -> dict[str, DataOrigin]:
        origins = {
            each.name: each.data.origin | {"sha256": self.digests[each.name].hexdigest(), "set_sha256": each.set_sha256}
            for each in self.stream.domains
        }
        sources = {Path(origin["source"]) for origin in origins.values()}
        if len(sources) > 1 and len({source.parent for source in sources}) == 1:  # a caption names their folder
            for origin in origins.values():
                origin["source"] = "/".join(Path(origin["source"]).parts[-2:])
        return origins


def blocks_of(count: int) -> Tensor:
    """The block of each of a domain's images. One that comes again, in any round or severity, is in the same block."""
    return torch.arange(count) * BLOCKS // count


BINS = 15  # of equal width, as in Guo et al., ICML 2017
_LEAST_LOG_PROBABILITY = -100.0  # so that one answer of exactly 0 does not make a mean infinite


def judged(logits: Tensor, labels: Tensor) -> Tensor:
    """Two rows, with a column for each image: its highest probability, and minus the log of its label's."""
    logs = logits.float().nan_to_num().log_softmax(dim=1)
    own = logs.gather(1, labels[:, None])[:, 0].clamp(min=_LEAST_LOG_PROBABILITY)
    return torch.stack([logs.amax(dim=1).exp(), -own])


class Calibration:
    """The sums for one domain."""

    def __init__(self) -> None:
        self.gaps = torch.zeros(BINS, dtype=torch.float64)  # in each bin of confidence: its sum, less the right answers
        self.loss, self.images = 0.0, 0

    def add(self, confidence: Tensor, losses: Tensor, right: Tensor) -> None:
        bins = ((confidence * BINS).ceil().long() - 1).clamp(0, BINS - 1)
        self.gaps.index_add_(0, bins, confidence.double() - right.double())
        self.loss += float(losses.double().sum())
        self.images += len(right)

    @property
    def error(self) -> float:
        """The expected calibration error, in percent."""
        return round(100 * float(self.gaps.abs().sum()) / self.images, 4)

    @property
    def mean_loss(self) -> float:
        """The negative log-likelihood, in nats."""
        return round(self.loss / self.images, 6)


class ShiftTracker:
    """Notes the batches at which a method's count of shifts rises. `found` is None if it keeps no count."""

    def __init__(self, method: Method, stream: Stream) -> None:
        self.method, self.sample = method, next(iter(stream.samples.values()))
        self.restart()
        self.found: list[int] | None = None if self.count is None else []

    def restart(self) -> None:
        self.count: int | None = inspect(self.method, self.sample).get("shifts")

    def look(self, batch: int) -> None:
        if self.found is not None:
            before = self.count
            self.restart()
            if self.count != before:
                self.found.append(batch)


# Counts toward the metrics of masks or boxes. Each frame is scored as it passes, and only its tally is kept.


@dataclass(frozen=True)
class _Frame:
    tally: Any
    row: int
    round: int
    block: int


class MetricCounter(Counter):
    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self.frames: dict[str, list[_Frame]] = {name: [] for name in self.digests}
        self.tallies: list[Any] = []  # of this segment
        self.errors: list[float | None] = []  # of its batches
        for name, scoring in stream.scorings.items():
            self.digests[name].update(ascii(scoring.class_map).encode())

    def count(self, segment: Segment, images: Tensor, answer: Any) -> None:
        for index in range(len(images)):
            domain, row = segment.image(len(self.tallies))
            scoring, target = self.stream.scorings[domain.name], target_of(domain.data, row)
            self.digests[domain.name].update(scoring.content(target))
            found = None if answer is None else scoring.prediction(answer[index], images.shape[2:], target)
            self.tallies.append(None if found is None else scoring.tally(found, target))
        main = None if answer is None else scoring.main(self.tallies[-len(images) :])
        self.errors.append(None if main is None else round(100 - main, 2))

    def finish(self, segment: Segment) -> None:
        for owner, domain in enumerate(segment.domains):
            places = (segment.owners == owner).nonzero().flatten()
            listed = (each.tolist() for each in (places, segment.rows[places], blocks_of(len(places))))
            self.frames[domain.name] += [
                _Frame(self.tallies[place], row, segment.round, block)
                for place, row, block in zip(*listed, strict=True)
            ]
        self.batch_errors += self.errors
        self.tallies, self.errors = [], []

    def figures(self) -> dict[str, Any]:
        for frames in self.frames.values():
            frames.sort(key=lambda frame: frame.row)  # boxes with equal scores are ranked by their images' order
        whole = self._by_domain(None)
        rounds = [whole] if self.stream.rounds == 1 else list(map(self._by_domain, range(self.stream.rounds)))
        metrics = _by_name({domain: each.overall for domain, each in whole.items()})
        by_round = [_by_name({domain: each.overall for domain, each in own.items()}) for own in rounds]
        main = next(iter(metrics))
        return {
            "errors": {domain: 100 - figure for domain, figure in metrics[main].items()},
            "round_errors": [100 - statistics.fmean(own[main].values()) for own in by_round],
            "block_errors": {
                domain: _pseudo_errors(self.stream.scorings[domain], self.frames[domain], figure)
                for domain, figure in metrics[main].items()
            },
            "task": self.stream.task.name,
            "metrics": metrics,
            "mean_metrics": {name: mean_of_known(domains.values()) for name, domains in metrics.items()},
            "class_metrics": _by_name({domain: each.by_class for domain, each in whole.items()}),
            "round_metrics": {name: [own[name] for own in by_round] for name in metrics},
        }

    def _by_domain(self, round: int | None) -> dict[str, Figures]:
        return {
            domain: self.stream.scorings[domain].figures([each.tally for each in frames if round in (None, each.round)])
            for domain, frames in self.frames.items()
        }


def _by_name(domains: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    names = dict.fromkeys(name for figures in domains.values() for name in figures)
    return {name: {domain: figures.get(name) for domain, figures in domains.items()} for name in names}


def _pseudo_errors(scoring: Scoring, frames: Sequence[_Frame], whole: float) -> list[float]:
    """The jackknife's pseudo-values, from the metric without each block in turn.

    A block's own mIoU or mAP would miss most classes, and so vary otherwise than the whole domain's. For a mean over
    images, pseudo-values are the blocks' own figures, so the same interval serves both.
    """
    if len({frame.block for frame in frames}) < BLOCKS:
        return []
    without = [scoring.main([frame.tally for frame in frames if frame.block != block]) for block in range(BLOCKS)]
    errors = [round(100 - BLOCKS * whole + (BLOCKS - 1) * each, 4) for each in without if each is not None]
    return errors if len(errors) == BLOCKS else []


# Counts a classifier's errors.


class ErrorCounter(Counter):
    def __init__(self, stream: Stream, *, keeps_logits: bool = False) -> None:
        super().__init__(stream)
        self.wrong: Tally[tuple[str, int]] = Tally()  # by domain and round
        self.blocks = {name: torch.zeros(2, BLOCKS, dtype=torch.long) for name in self.digests}  # wrong, and played
        self.calibrations = {name: Calibration() for name in self.digests}
        self.logits: list[Tensor] | None = [] if keeps_logits else None
        self.labels = torch.zeros(0, dtype=torch.long)  # of this segment, as the next two are
        self.predictions: list[Tensor] = []
        self.judged: list[Tensor] = []

    def start(self, segment: Segment) -> None:
        super().start(segment)
        self.labels, self.predictions, self.judged = segment.labels(), [], []

    def count(self, segment: Segment, images: Tensor, answer: Tensor | None) -> None:
        """`answer` is logits."""
        if answer is None:
            return
        logits = self.stream.outputs.scored(answer) if self.stream.outputs else answer
        start = len(self.predictions) * self.batch_size
        self.predictions.append(logits.argmax(dim=1))
        self.judged.append(judged(logits, self.labels[start : start + len(logits)]))
        if self.logits is not None:
            self.logits.append(logits.float())

    def finish(self, segment: Segment) -> None:
        for owner, domain in enumerate(segment.domains):
            self.digests[domain.name].update(domain.data.labels[segment.rows[segment.owners == owner]].numpy().data)
        if not self.predictions:
            return
        wrong, (confidence, losses) = (torch.cat(self.predictions) != self.labels).long(), torch.cat(self.judged, dim=1)
        for owner, domain in enumerate(segment.domains):
            own = segment.owners == owner
            self.wrong[domain.name, segment.round] += int(wrong[own].sum())
            self.calibrations[domain.name].add(confidence[own], losses[own], 1 - wrong[own])
            blocks = blocks_of(int(own.sum()))
            self.blocks[domain.name].index_add_(1, blocks, torch.stack([wrong[own], torch.ones_like(blocks)]))
        self.batch_errors += [round(100 * int(batch.sum()) / len(batch), 2) for batch in wrong.split(self.batch_size)]

    def figures(self) -> dict[str, Any]:
        rounds = range(self.stream.rounds)
        return {
            "errors": self._errors(rounds),
            "calibration_errors": {name: each.error for name, each in self.calibrations.items()},
            "log_losses": {name: each.mean_loss for name, each in self.calibrations.items()},
            "round_errors": [statistics.fmean(self._errors([index]).values()) for index in rounds],
            "block_errors": {  # a domain with fewer images than blocks has none
                name: (100 * wrong.double() / played).round(decimals=4).tolist() if played.all() else []
                for name, (wrong, played) in self.blocks.items()
            },
        }

    def _errors(self, rounds: Sequence[int]) -> dict[str, float]:
        played = {name: self.played[name] // self.stream.rounds * len(rounds) for name in self.digests}
        return {name: 100 * sum(self.wrong[name, index] for index in rounds) / played[name] for name in played}
