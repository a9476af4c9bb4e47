"""The protocols: in what order a stream's images are played. Each draws from the global generator."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from numbers import Real

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from shiftplug._adaptation.corruptions.formulas import CorruptedSet
from shiftplug._adaptation.corruptions.regenerated import Regenerated
from shiftplug._core.errors import ShiftplugError, whole_number
from shiftplug._core.fingerprints import content_fingerprint, key_digest
from shiftplug._core.random_state import seeded
from shiftplug._core.records import fingerprint
from shiftplug._data.image_set import ImageSet

# The parts that a protocol arranges a stream from.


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


# The protocol clips: video that is simulated from still images, as by a camera that sways before each in turn.


CLIP_FRAMES = 12
_SWAY = 1 / 24  # of a side, at most


def as_clips(domain: StreamDomain) -> StreamDomain:
    """As many frames as the domain has images, from its first images. Draws from the global generator."""
    frames = (domain.rows[:, None] * CLIP_FRAMES + torch.arange(CLIP_FRAMES)).flatten()
    return replace(domain, data=_Frames(domain.data, int(torch.randint(2**31, ()))), rows=frames[: len(domain.rows)])


class _Frames(ImageSet):
    """Row `CLIP_FRAMES * i + t` is frame `t` of image `i`. It moves by whole pixels, so that noise is not blurred."""

    def __init__(self, stills: ImageSet, phase: int) -> None:
        super().__init__(stills.labels.repeat_interleave(CLIP_FRAMES), stills.classes, stills.origin["source"])
        self.stills, self.phase = stills, phase % 1000

    def read(self, rows: Tensor) -> Tensor:
        scenes, scene_of = (rows // CLIP_FRAMES).unique(return_inverse=True)
        stills = self.stills.batch(scenes)
        height, width = stills.shape[2:]
        down, across = (min(max(round(_SWAY * side), 1), side - 1) for side in (height, width))
        padded = F.pad(stills, (across, across, down, down), mode="reflect")
        time = (rows + self.phase).double()
        tops = (down * (1 + (0.9 * time).sin())).round().long().tolist()  # two rates, so that the path is no line
        lefts = (across * (1 + (0.55 * time).cos())).round().long().tolist()
        places = zip(scene_of.tolist(), tops, lefts, strict=True)
        return torch.stack([padded[scene, :, top : top + height, left : left + width] for scene, top, left in places])


# The protocol drift: from the middle of one domain to the middle of the next, the first turns into the second.
#
# Corruptions of the same images are cross-faded. Other domains are interleaved, with a rising share of the second.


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


# Orders in which the classes are not mixed evenly. Each draws from the global generator.


_MOST_SLOTS = 100


def by_class(domain: StreamDomain) -> StreamDomain:
    """Each class in one unbroken run, and the runs in random order."""
    labels = domain.data.labels[domain.rows]
    ranks = torch.randperm(int(labels.max()) + 1)[labels]
    return replace(domain, rows=domain.rows[ranks.argsort(stable=True)])


def by_dirichlet(domain: StreamDomain, concentration: float) -> StreamDomain:
    """As in NOTE (Gong et al., NeurIPS 2022): time is cut into slots, and each class is spread unevenly over them.

    Its shares of the slots are a draw from a Dirichlet distribution. In a slot, the classes come in runs.
    """
    classes, labels = domain.data.labels[domain.rows].unique(return_inverse=True)
    slots, random = min(len(classes), _MOST_SLOTS), np.random.default_rng(int(torch.randint(2**62, ())))
    runs = torch.empty_like(labels)
    for label, shares in enumerate(random.dirichlet([concentration] * slots, len(classes))):
        own = labels == label
        places = (np.arange(count := int(own.sum())) + random.random()) / count
        runs[own] = torch.from_numpy(shares.cumsum()[:-1].searchsorted(places, side="right")) * len(classes) + label
    ranks = torch.rand(slots, len(classes)).argsort(dim=1) + len(classes) * torch.arange(slots)[:, None]
    return replace(domain, rows=domain.rows[ranks.flatten()[runs].argsort(stable=True)])


PROTOCOLS = (
    "continual",
    "reset",
    "gradual",
    "mixed",
    "correlated",
    "dirichlet",
    "recurring",
    "video",
    "clips",
    "drift",
    "few-classes",
)
_ROUNDS = 3
MAX_ROUNDS = 1000
_CONCENTRATION = 0.1  # NOTE's and RoTTA's
_CONCENTRATIONS = 1e-6, 1e6


def check_protocol(protocol: str, rounds: int | None) -> int:
    """The number of rounds, once both are known to be valid."""
    if protocol not in PROTOCOLS:
        raise ShiftplugError(f"unknown protocol {protocol!r}; protocols: {', '.join(PROTOCOLS)}")
    if rounds is None:
        return _ROUNDS if protocol == "recurring" else 1
    if protocol != "recurring":
        raise ShiftplugError(f"rounds is for the protocol recurring, not {protocol}")
    if whole_number("rounds", rounds) > MAX_ROUNDS:
        raise ShiftplugError(f"rounds must be at most {MAX_ROUNDS}, not {rounds}")
    return rounds


def check_concentration(protocol: str, concentration: float | None) -> float | None:
    """The one that the protocol uses."""
    if concentration is None:
        return _CONCENTRATION if protocol == "dirichlet" else None
    if protocol != "dirichlet":
        raise ShiftplugError(f"concentration is for the protocol dirichlet, not {protocol}")
    least, most = _CONCENTRATIONS
    if isinstance(concentration, bool) or not (isinstance(concentration, Real) and least <= concentration <= most):
        raise ShiftplugError(f"concentration must be a number from {least:g} to {most:g}, not {concentration!r}")
    return float(concentration)


def arrange(protocol: str, domains: Sequence[StreamDomain], rounds: int, concentration: float | None) -> list[Segment]:
    if protocol == "gradual":
        return [_alone(step) for domain in domains for step in _rising_and_falling(domain)]
    if protocol == "mixed":
        return [_mixed(domains)]
    if protocol == "drift":
        return [drift(domains)]
    if protocol == "correlated":
        return [_alone(by_class(domain)) for domain in domains]
    if concentration is not None:
        return [_alone(by_dirichlet(domain, concentration)) for domain in domains]
    if protocol == "clips":
        return [_alone(as_clips(domain)) for domain in domains]
    once = [replace(_alone(domain), reset=protocol == "reset") for domain in domains]
    return [replace(segment, round=index) for index in range(rounds) for segment in once]


def _alone(domain: StreamDomain) -> Segment:
    return Segment(domain.name, [domain], torch.zeros((), dtype=torch.long).expand_as(domain.rows), domain.rows)


def _rising_and_falling(domain: StreamDomain) -> list[StreamDomain]:
    """Severity 1, 2, ..., the domain's own, ..., 2, 1."""
    if not isinstance(domain.data, CorruptedSet):
        raise ShiftplugError(
            f"the protocol gradual needs severities, and {domain.name!r} has none; "
            "use a corruption benchmark, or corrupt a clean set"
        )
    rising = [replace(domain, data=domain.data.at_severity(level)) for level in range(1, domain.data.severity)]
    return [*rising, domain, *reversed(rising)]


def _mixed(domains: Sequence[StreamDomain]) -> Segment:
    owners = torch.arange(len(domains)).repeat_interleave(torch.tensor([len(domain.rows) for domain in domains]))
    order = torch.randperm(len(owners))
    return Segment("mixed", domains, owners[order], torch.cat([domain.rows for domain in domains])[order])
