"""The bookkeeping of one run over a stream."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from shiftplug._adaptation.evaluation.segments import Segment, StreamDomain
from shiftplug._adaptation.evaluation.stream import Stream, inspect
from shiftplug._adaptation.method import Method
from shiftplug._core.provenance import DataOrigin
from shiftplug._data.image_set import as_float
from shiftplug._reports.versus_source import BLOCKS

_READ_AHEAD = 2**21  # values, in whole batches: a read has a fixed cost, which a small batch would feel


class ErrorCounter:
    """Reads the images, and keeps the labels on this side."""

    def __init__(self, stream: Stream) -> None:
        self.batch_size, self.domains = stream.batch_size, stream.domains
        values = self.batch_size * max(sample.numel() for sample in stream.samples.values())
        self.block = self.batch_size * max(_READ_AHEAD // values, 1)
        self.digests = {domain.name: hashlib.sha256() for domain in stream.domains}
        self.wrong: Counter[tuple[str, int]] = Counter()  # by domain and round
        self.played: Counter[tuple[str, int]] = Counter()
        self.blocks = {name: torch.zeros(2, BLOCKS, dtype=torch.long) for name in self.digests}  # wrong, and played
        self.batch_errors: list[float] = []
        self.starts: list[list[str | int]] = []

    def start(self, segment: Segment) -> None:
        for name, image in segment.starts or [(segment.name, 0)]:
            self.starts.append([name, len(self.batch_errors) + image // self.batch_size])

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

    def mark(self, segment: Segment, predictions: Tensor) -> None:
        wrong = torch.empty_like(predictions)
        for owner, domain in enumerate(segment.domains):
            own = segment.owners == owner
            labels = domain.data.labels[segment.rows[own]]
            wrong[own] = (predictions[own] != labels).long()
            self.digests[domain.name].update(labels.numpy().data)
            self.wrong[domain.name, segment.round] += int(wrong[own].sum())
            self.played[domain.name, segment.round] += len(labels)
            # An image that comes again, in a later round or at another severity, falls in the same block.
            blocks = torch.arange(len(labels)) * BLOCKS // len(labels)
            self.blocks[domain.name].index_add_(1, blocks, torch.stack([wrong[own], torch.ones_like(blocks)]))
        self.batch_errors += [round(100 * int(batch.sum()) / len(batch), 2) for batch in wrong.split(self.batch_size)]

    def record(self) -> dict[str, DataOrigin]:
        return {d.name: d.data.origin | {"sha256": self.digests[d.name].hexdigest()} for d in self.domains}

    def errors(self, rounds: Sequence[int]) -> dict[str, float]:
        return {
            name: 100 * sum(self.wrong[name, i] for i in rounds) / sum(self.played[name, i] for i in rounds)
            for name in self.digests
        }

    def block_errors(self) -> dict[str, list[float]]:
        """A domain with fewer images than blocks has none."""
        return {
            name: (100 * wrong.double() / played).round(decimals=4).tolist() if played.all() else []
            for name, (wrong, played) in self.blocks.items()
        }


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
