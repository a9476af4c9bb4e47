"""What the counting of every task shares."""

import hashlib
from abc import ABC, abstractmethod
from collections import Counter as Tally
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shiftplug._adaptation.evaluation.segments import Segment, StreamDomain
from shiftplug._adaptation.evaluation.stream import Stream
from shiftplug._core.provenance import DataOrigin
from shiftplug._data.image_set import as_float
from shiftplug._reports.versus_source import BLOCKS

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
