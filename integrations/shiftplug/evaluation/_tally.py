"""The bookkeeping of one run over a stream."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from shiftplug._method import Method
from shiftplug.data._sets import as_float
from shiftplug.evaluation._protocols import Domain, Stretch
from shiftplug.evaluation._stream import Stream, inspect

_READ_AHEAD = 2**21  # values, in whole batches: a read has a fixed cost, which a small batch would feel


class Tally:
    """Reads the images, and keeps the labels on this side."""

    def __init__(self, stream: Stream) -> None:
        self.batch_size, self.domains = stream.batch_size, stream.domains
        values = self.batch_size * max(sample.numel() for sample in stream.samples.values())
        self.block = self.batch_size * max(_READ_AHEAD // values, 1)
        self.digests = {domain.name: hashlib.sha256() for domain in stream.domains}
        self.wrong: Counter[tuple[str, int]] = Counter()  # by domain and round
        self.played: Counter[tuple[str, int]] = Counter()
        self.batch_errors: list[float] = []
        self.starts: list[list[str | int]] = []

    def batches(self, stretch: Stretch) -> Iterator[Tensor]:
        for start in range(0, len(stretch.rows), self.block):
            owners, rows = (each[start : start + self.block] for each in (stretch.owners, stretch.rows))
            if len(stretch.domains) == 1:
                images = self._read(stretch.domains[0], rows)
            else:
                parts = [
                    self._read(stretch.domains[owner], rows[owners == owner]) for owner in owners.unique().tolist()
                ]
                images = torch.cat(parts)[owners.argsort(stable=True).argsort()]
            yield from images.split(self.batch_size)

    def _read(self, domain: Domain, rows: Tensor) -> Tensor:
        images = domain.data.read(rows).contiguous()
        self.digests[domain.name].update(images.numpy().data)
        return as_float(images)

    def mark(self, stretch: Stretch, predictions: Tensor) -> None:
        wrong = torch.empty_like(predictions)
        for owner, domain in enumerate(stretch.domains):
            own = stretch.owners == owner
            labels = domain.data.labels[stretch.rows[own]]
            wrong[own] = (predictions[own] != labels).long()
            self.digests[domain.name].update(labels.numpy().data)
            self.wrong[domain.name, stretch.round] += int(wrong[own].sum())
            self.played[domain.name, stretch.round] += len(labels)
        self.batch_errors += [round(100 * int(batch.sum()) / len(batch), 2) for batch in wrong.split(self.batch_size)]

    def record(self) -> dict[str, dict[str, object]]:
        return {d.name: d.data.origin | {"sha256": self.digests[d.name].hexdigest()} for d in self.domains}

    def errors(self, rounds: Sequence[int]) -> dict[str, float]:
        return {
            name: 100 * sum(self.wrong[name, i] for i in rounds) / sum(self.played[name, i] for i in rounds)
            for name in self.digests
        }


class Shifts:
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
