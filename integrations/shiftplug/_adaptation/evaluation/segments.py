"""The parts that a protocol arranges a stream from."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from shiftplug._adaptation.corruptions.regenerated import Regenerated
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.fingerprints import content_fingerprint, key_digest
from shiftplug._core.random_state import seeded
from shiftplug._core.records import fingerprint
from shiftplug._data.image_set import ImageSet

_SAMPLE_IMAGES, _SAMPLE_VALUES = 1024, 2**23  # the most that are read to know a set


@dataclass(frozen=True)
class StreamDomain:
    name: str
    data: ImageSet
    rows: Tensor  # those that are played, in their usual order

    @cached_property
    def set_sha256(self) -> str:
        """Of all the labels, and of evenly spaced images with any masks or boxes: the same for any seed or limit."""
        data = self.data.clean if isinstance(self.data, Regenerated) else self.data
        digests = [fingerprint([self.data.labels])]
        # A user's Dataset may draw random numbers, and an image that is not played need not be readable.
        with seeded(0), suppress(ShiftplugError):
            count = min(max(_SAMPLE_VALUES // data.read(torch.tensor([0])).numel(), 4), _SAMPLE_IMAGES, len(data))
            rows = torch.arange(count) * len(data) // count
            if isinstance(self.data, Regenerated):
                digests.append(self.data.clean_identity(rows))  # which is read once for all its corruptions
            else:
                digests.append(fingerprint(map(data.read, rows.split(64 if data.annotations is None else 1))))
            if data.annotations is not None:
                digests += [content_fingerprint(data.annotations.target(row)) for row in rows.tolist()]
        return key_digest(digests)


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
