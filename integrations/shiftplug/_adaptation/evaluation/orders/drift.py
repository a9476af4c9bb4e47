"""The protocol drift: from the middle of one domain to the middle of the next, the first turns into the second.

Corruptions of the same images are cross-faded. Other domains are interleaved, with a rising share of the second.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from shiftplug._adaptation.corruptions.severities import CorruptedSet
from shiftplug._adaptation.evaluation.segments import Segment, StreamDomain
from shiftplug._data.image_set import ImageSet


def transitions(domains: Sequence[StreamDomain]) -> list[str]:
    """How each domain turns into the next."""
    return ["cross-fade" if _same_images(*pair) else "interleave" for pair in pairwise(domains)]


def drift(domains: Sequence[StreamDomain]) -> Segment:
    """One segment, so that no batch ends where a domain does. Each domain's images keep their order."""
    kinds = [None, *transitions(domains), None]
    played, times = [], []
    for index, domain in enumerate(domains):
        before, after = kinds[index : index + 2]
        offsets = _offsets(len(domain.rows))
        interleaved = torch.where(offsets < 0, before == "interleave", after == "interleave")
        times.append(index + torch.where(interleaved, _spread(offsets), offsets))
        neighbours = {
            side: domains[index + side].data for side, kind in ((-1, before), (1, after)) if kind == "cross-fade"
        }
        played.append(replace(domain, data=_CrossFaded(domain, neighbours)) if neighbours else domain)

    counts = [len(domain.rows) for domain in domains]
    order = torch.cat(times).argsort(stable=True)
    owners = torch.arange(len(domains)).repeat_interleave(torch.tensor(counts))
    rows = torch.cat([domain.rows for domain in domains])
    starts = list(zip((domain.name for domain in domains), accumulate(counts[:-1], initial=0), strict=True))
    return Segment("drift", played, owners[order], rows[order], starts=starts)


def _same_images(one: StreamDomain, other: StreamDomain) -> bool:
    """Equal labels would not show it: different images may be listed in the same order of classes."""
    return (
        isinstance(one.data, CorruptedSet)
        and isinstance(other.data, CorruptedSet)
        and one.rows.equal(other.rows)
        and one.data.labels.equal(other.data.labels)
        and one.data.clean_identity(one.rows) == other.data.clean_identity(other.rows)
    )


def _offsets(count: int) -> Tensor:
    """Each image's place in its domain, from -1/2 to 1/2. The middles of two neighbouring domains are 1 apart."""
    return (torch.arange(count, dtype=torch.float64) + 0.5) / count - 0.5


def _spread(offsets: Tensor) -> Tensor:
    """Stretch each half of a domain to its neighbour's middle, with a density that falls linearly to zero there.

    A density of 1 - t puts t - t^2 / 2 of the images before the time t. This is that function's inverse.
    """
    return offsets.sign() * (1 - (1 - 2 * offsets.abs()).sqrt())


class _CrossFaded(ImageSet):
    """A domain whose images are each blended with the same image of the nearer neighbour, by up to a half."""

    def __init__(self, domain: StreamDomain, neighbours: dict[int, ImageSet]) -> None:
        super().__init__(domain.data.labels, domain.data.classes, domain.data.origin["source"])
        self.own, self.neighbours = domain.data, neighbours  # -1 is the one before, and 1 the one after
        self.annotations = domain.data.annotations
        self.offsets = torch.zeros(len(self))
        self.offsets[domain.rows] = _offsets(len(domain.rows)).float()

    def read(self, rows: Tensor) -> Tensor:
        images = self.own.batch(rows)
        for side, neighbour in self.neighbours.items():
            weights = side * self.offsets[rows]
            if (near := weights > 0).any():
                images[near] = images[near].lerp(neighbour.batch(rows[near]), weights[near].view(-1, 1, 1, 1))
        return images
