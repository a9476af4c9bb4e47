"""The parts that a protocol arranges a stream from."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shiftplug._data.image_set import ImageSet


@dataclass(frozen=True)
class StreamDomain:
    name: str
    data: ImageSet
    rows: Tensor  # those that are played, in their usual order


@dataclass(frozen=True)
class Segment:
    """A part of the stream that no batch reaches across."""

    name: str
    domains: Sequence[StreamDomain]  # one, unless they are mixed or drift
    owners: Tensor  # for each image in playing order, its index in `domains`
    rows: Tensor  # and its row there
    round: int = 0
    reset: bool = False  # whether the method is reset first
    starts: Sequence[tuple[str, int]] = ()  # where domains follow each other within it: the image where each takes over

    def image(self, place: int) -> tuple[StreamDomain, int]:
        """The domain and the row of the image that is played at `place`."""
        return self.domains[int(self.owners[place])], int(self.rows[place])

    def labels(self) -> Tensor:
        """The label of each image, in playing order."""
        labels = torch.empty(len(self.rows), dtype=torch.long)
        for owner, domain in enumerate(self.domains):
            labels[self.owners == owner] = domain.data.labels[self.rows[self.owners == owner]].long()
        return labels
