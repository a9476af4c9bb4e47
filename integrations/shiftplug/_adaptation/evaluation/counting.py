"""Reads a stream's batches, and counts errors, calibration and metrics as the predictions come."""

import hashlib
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shiftplug._adaptation.evaluation.metrics import Figures, Scoring
from shiftplug._adaptation.evaluation.protocols import Segment, StreamDomain
from shiftplug._adaptation.evaluation.stream import Stream
from shiftplug._core.provenance import DataOrigin
from shiftplug._core.runtime import read_ahead
from shiftplug._data.image_set import as_float
from shiftplug._data.readers.pictures import PictureSet
from shiftplug._reports.records import mean_of_known
from shiftplug._reports.versus_source import BLOCKS

BINS = 15  # for the calibration error; of equal width, as in Guo et al., ICML 2017
_LEAST_LOG_PROBABILITY = -100.0  # so that one probability of exactly 0 does not make a mean infinite
_READ_AHEAD = 2**21  # values, in whole batches: a read has a fixed cost, which a small batch would feel


class Batch(NamedTuple):
    images: Tensor
    targets: Any  # a tensor of labels; or for each frame, its `Scoring` and its mask or boxes


class Reader:
    """Reads a stream, and hashes each domain's images and labels as they pass."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.digests = {
            domain.name: hashlib.sha256(ascii(domain.scoring.class_map).encode() if domain.scoring else b"")
            for domain in stream.domains
        }

    def batches(self, segment: Segment) -> Iterator[Batch]:
        size = self.stream.batch_size
        if segment.domains[0].scoring:  # frames may differ in size, so none are read ahead
            for start in range(0, len(segment.rows), size):
                images = self._images(segment, slice(start, start + size))
                yield Batch(images, [self._target(*segment.image(start + index)) for index in range(len(images))])
            return
        labels, values = segment.labels(), size * max(map(torch.numel, self.stream.samples.values()))
        ahead = size * max(_READ_AHEAD // values, 1)
        parts = [slice(start, start + ahead) for start in range(0, len(segment.rows), ahead)]
        read: Iterator[Tensor] = (self._images(segment, part) for part in parts)
        if all(isinstance(domain.data, PictureSet) for domain in segment.domains):  # a Dataset may draw random numbers
            read = read_ahead(read, 1)
        for part, images in zip(parts, read, strict=True):
            yield from map(Batch, images.split(size), labels[part].split(size))
        for owner, domain in enumerate(segment.domains):
            self.digests[domain.name].update(domain.data.labels[segment.rows[segment.owners == owner]].numpy().data)

    def _images(self, segment: Segment, part: slice) -> Tensor:
        owners, rows, parts = segment.owners[part], segment.rows[part], []
        for owner in owners.unique().tolist():
            images = segment.domains[owner].data.read(rows[owners == owner]).contiguous()
            self.digests[segment.domains[owner].name].update(images.numpy().data)
            parts.append(as_float(images))
        return parts[0] if len(parts) == 1 else torch.cat(parts)[owners.argsort(stable=True).argsort()]

    def _target(self, domain: StreamDomain, row: int) -> tuple[Scoring, Any]:
        assert domain.scoring is not None
        target = domain.target(row)
        self.digests[domain.name].update(domain.scoring.content(target))
        return domain.scoring, target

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


def _blocks(segment: Segment) -> Tensor:
    """Each image's block of its domain. One that comes again, in any round or severity, is in the same block."""
    blocks = torch.empty_like(segment.rows)
    for owner, count in enumerate(segment.owners.bincount().tolist()):
        blocks[segment.owners == owner] = torch.arange(count) * BLOCKS // count
    return blocks


class ErrorCounter:
    """For a classifier. Call `count` for each batch, and `finish` after each segment. Each sum is by domain."""

    def __init__(self, stream: Stream, *, keeps_logits: bool = False) -> None:
        self.stream, self.keeps_logits, domains = stream, keeps_logits, len(stream.domains)
        self.wrong, self.images = torch.zeros(2, domains, stream.rounds, BLOCKS, dtype=torch.float64)
        self.gaps = torch.zeros(domains, BINS, dtype=torch.float64)  # the confidences in each bin, less the hits
        self.losses = torch.zeros(domains, dtype=torch.float64)  # negative log-likelihood, in nats
        self.batch_errors: list[float] = []
        self.logits: list[Tensor] = []
        self.pending: list[tuple[Tensor, Tensor, Tensor]] = []  # of this segment: wrong, confidence and loss

    def count(self, batch: Batch, logits: Tensor) -> None:
        logits = self.stream.outputs.scored(logits) if self.stream.outputs else logits
        wrong, logs = logits.argmax(dim=1) != batch.targets, logits.float().nan_to_num().log_softmax(dim=1)
        losses = -logs.gather(1, batch.targets[:, None])[:, 0].clamp(min=_LEAST_LOG_PROBABILITY)
        self.pending.append((wrong, logs.amax(dim=1).exp(), losses))
        self.batch_errors.append(round(100 * int(wrong.sum()) / len(wrong), 2))
        if self.keeps_logits:
            self.logits.append(logits.float())

    def finish(self, segment: Segment) -> None:
        wrong, confidence, losses = (torch.cat(parts) for parts in zip(*self.pending, strict=True))
        domains, blocks = self.stream.domain_numbers(segment), _blocks(segment)
        for sums, values in ((self.wrong, wrong), (self.images, torch.ones_like(wrong))):
            sums[:, segment.round].index_put_((domains, blocks), values.double(), accumulate=True)
        bins = ((confidence * BINS).ceil().long() - 1).clamp(0, BINS - 1)
        self.gaps.index_put_((domains, bins), confidence.double() - (~wrong).double(), accumulate=True)
        self.losses.index_add_(0, domains, losses.double())
        self.pending = []

    def figures(self) -> dict[str, Any]:
        """The fields of a `Report` that depend on the task. A domain with fewer images than blocks has no blocks."""

        def errors(over: int | tuple[int, int]) -> Tensor:
            return 100 * self.wrong.sum(over) / self.images.sum(over)

        def by_domain(values: Tensor) -> dict[str, Any]:
            return {domain.name: own for domain, own in zip(self.stream.domains, values.tolist(), strict=True)}

        images, blocks = self.images.sum((1, 2)), by_domain(errors(1).round(decimals=4))
        return {
            "errors": by_domain(errors((1, 2))),
            "images": by_domain(images.long()),
            "calibration_errors": by_domain((100 * self.gaps.abs().sum(1) / images).round(decimals=4)),
            "log_losses": by_domain((self.losses / images).round(decimals=6)),
            "round_errors": list(map(statistics.fmean, errors(2).T.tolist())),
            "block_errors": {name: [] if math.isnan(sum(own)) else own for name, own in blocks.items()},
            "batch_errors": self.batch_errors,
        }


class _Frame(NamedTuple):
    tally: Any
    row: int
    round: int
    block: int


class MetricCounter:
    """The same for masks or boxes. Each frame is scored as it passes, and only its tally is kept."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.scorings = {domain.name: domain.scoring for domain in stream.domains if domain.scoring}
        self.frames: dict[str, list[_Frame]] = {name: [] for name in self.scorings}
        self.batch_errors: list[float | None] = []
        self.pending: list[Any] = []  # the tallies of this segment

    def count(self, batch: Batch, output: Any) -> None:
        for (scoring, target), own in zip(batch.targets, output, strict=True):
            self.pending.append(scoring.tally(scoring.prediction(own, batch.images.shape[2:], target), target))
        main = scoring.main(self.pending[-len(batch.images) :])
        self.batch_errors.append(None if main is None else round(100 - main, 2))

    def finish(self, segment: Segment) -> None:
        for place, (tally, block) in enumerate(zip(self.pending, _blocks(segment).tolist(), strict=True)):
            domain, row = segment.image(place)
            self.frames[domain.name].append(_Frame(tally, row, segment.round, block))
        self.pending = []

    def figures(self) -> dict[str, Any]:
        for frames in self.frames.values():
            frames.sort(key=lambda frame: frame.row)  # boxes with equal scores are ranked by their images' order
        whole = self._by_domain(None)
        rounds = [whole] if self.stream.rounds == 1 else list(map(self._by_domain, range(self.stream.rounds)))
        metrics = _transposed({domain: each.overall for domain, each in whole.items()})
        by_round = [_transposed({domain: each.overall for domain, each in own.items()}) for own in rounds]
        main = next(iter(metrics))
        return {
            "errors": {domain: 100 - figure for domain, figure in metrics[main].items()},
            "images": {domain: len(frames) for domain, frames in self.frames.items()},
            "round_errors": [100 - statistics.fmean(own[main].values()) for own in by_round],
            "block_errors": {
                domain: _jackknife_errors(self.scorings[domain], self.frames[domain], figure)
                for domain, figure in metrics[main].items()
            },
            "batch_errors": self.batch_errors,
            "task": self.stream.task.name,
            "metrics": metrics,
            "mean_metrics": {name: mean_of_known(domains.values()) for name, domains in metrics.items()},
            "class_metrics": _transposed({domain: each.by_class for domain, each in whole.items()}),
            "round_metrics": {name: [own[name] for own in by_round] for name in metrics},
        }

    def _by_domain(self, round: int | None) -> dict[str, Figures]:
        return {
            domain: self.scorings[domain].figures([each.tally for each in frames if round in (None, each.round)])
            for domain, frames in self.frames.items()
        }


def _transposed(domains: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    names = dict.fromkeys(name for figures in domains.values() for name in figures)
    return {name: {domain: figures.get(name) for domain, figures in domains.items()} for name in names}


def _jackknife_errors(scoring: Scoring, frames: Sequence[_Frame], whole: float) -> list[float]:
    """The jackknife's pseudo-values, from the metric without each block in turn.

    A block's own mIoU or mAP would miss most classes, and so vary otherwise than the whole domain's. For a mean over
    images, pseudo-values are the blocks' own figures, so the same interval serves both.
    """
    if len({frame.block for frame in frames}) < BLOCKS:
        return []
    without = [scoring.main([frame.tally for frame in frames if frame.block != block]) for block in range(BLOCKS)]
    errors = [round(100 - BLOCKS * whole + (BLOCKS - 1) * each, 4) for each in without if each is not None]
    return errors if len(errors) == BLOCKS else []
