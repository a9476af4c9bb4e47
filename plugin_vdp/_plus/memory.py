"""What `vdp-plus` holds for images of one shape: their domains, each one's correction, and the images to learn from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import product

import torch
from torch import Tensor

from plugin_vdp._plus.correction import Correction
from plugin_vdp._plus.rounds import Round
from shiftplug.toolkit import Domains

CLEAN = 0  # the number of the domain of `calibrate`'s images, which never gets a correction
SETTLED = 256  # distinct images. A round that has seen this many is a domain's last
GROWTH = 4  # a domain learns again once it has this many times as many images
_MIN_IMAGES = 8  # until then, a domain that does not fill the batch may be a few odd images, and gets no work
_MAX_SPLIT_OFF = 0.25  # of its images. A domain that loses more to new ones learns anew
_RECENT = 64  # images are held whatever their domain, since a shift may be noticed this late
_MAX_SAMPLE_VALUES = 2**24  # in the images of a domain: 64 MB
_FULL_SAMPLES = 4  # all domains together hold this many times as much


@dataclass(frozen=True)
class Domain:
    correction: Correction = field(default_factory=Correction)
    seen: int = 0  # how many images it had when its latest round began
    latest: int = -1  # the serial number of the last of them
    round: Round | None = None  # that is under way

    @property
    def settled(self) -> bool:
        return self.seen >= SETTLED and self.round is None

    def interrupted(self) -> "Domain":
        """It keeps its correction, and repeats any round that was under way once it has new images."""
        return replace(self, seen=self.seen // GROWTH, round=None) if self.round else self


@dataclass(frozen=True)
class Memory:
    """It is never changed, so `predict` can work on it and keep nothing."""

    detector: Domains
    domains: Mapping[int, Domain] = field(default_factory=dict)  # by number
    images: Mapping[int, Tensor] = field(default_factory=dict)  # by serial number, oldest first

    @property
    def corrections(self) -> dict[int, Correction]:
        return {number: domain.correction for number, domain in self.domains.items()}

    def observe(self, images: Tensor, threshold: float, pool: int, dense: bool) -> tuple["Memory", Tensor]:
        """The memory with a batch in its domains, and the number of each image's domain."""
        detector, numbers, serials = self.detector.observe(images, threshold, pool, dense=dense)
        domains = {number: self.domains.get(number, Domain()) for number in detector.numbers}
        if founded := [detector.members(number) for number in domains.keys() - self.domains.keys()]:
            for number in domains.keys() & self.domains.keys():
                split_off = torch.isin(self.detector.members(number), torch.cat(founded))
                if split_off.sum() > _MAX_SPLIT_OFF * (self.detector.labels == number).sum():  # migrated rows count too
                    domains[number] = Domain(domains[number].correction)
            for gone, number in product(self.domains.keys() - domains.keys(), domains.keys() - self.domains.keys()):
                if torch.isin(detector.members(number), self.detector.members(gone)).float().mean() > _MAX_SPLIT_OFF:
                    domains[number] = self.domains[gone]  # it was cut and joined again, and so has a new number
        new = {serial: image.clone() for serial, image in zip(serials.tolist(), images, strict=True) if serial >= 0}
        return Memory(detector, domains, {**self.images, **new}), numbers

    def with_domain(self, number: int, domain: Domain) -> "Memory":
        return replace(self, domains={**self.domains, number: domain})

    def due(self, number: int, window: int, piece: int, *, fills_batch: bool) -> Domain:
        """The domain, with a round begun if it has grown enough since its last."""
        domain = self.domains[number]
        if number == CLEAN or domain.round or domain.settled or not self.images:
            return domain
        members = self.detector.members(number).tolist()
        if len(members) < _MIN_IMAGES and not fills_batch:
            return domain
        goal = min(max(GROWTH * domain.seen, 1), window if domain.seen < window else SETTLED)
        sample = self._sample(members)
        count = domain.seen + sum(serial > domain.latest for serial in members)
        if len(sample) < min(count, window, self._capacity):  # the others were not kept, as in a saved state
            count = len(sample)
        if count < goal:
            return domain
        return Domain(domain.correction, count, members[-1], Round(tuple(sample), domain.correction, piece))

    @property
    def _room(self) -> int:
        """How many images fill a domain's share of memory."""
        return max(_MAX_SAMPLE_VALUES // next(iter(self.images.values())).numel(), _MIN_IMAGES)

    @property
    def _capacity(self) -> int:
        """How many images a domain holds."""
        return min(self._room, SETTLED)

    def _sample(self, members: list[int]) -> list[int]:
        return [serial for serial in members if serial in self.images][-self._capacity :]

    def pruned(self) -> "Memory":
        """With only the images that a round may need. If those are too many, the oldest give way.

        A domain whose images have all given way has long been absent, and its round is dropped too.
        """
        if not self.images:
            return self
        learning = [number for number, domain in self.domains.items() if number != CLEAN and not domain.settled]
        samples = {number: self._sample(self.detector.members(number).tolist()) for number in learning}
        recent = [*self.images][-min(_RECENT, self._capacity) :]
        kept = set(sorted(set(recent).union(*samples.values()))[-_FULL_SAMPLES * self._room :])
        absent = {number: self.domains[number].interrupted() for number in learning if kept.isdisjoint(samples[number])}
        domains = {**self.domains, **absent}
        kept.update(*(domain.round.serials for domain in domains.values() if domain.round))
        return Memory(self.detector, domains, {serial: self.images[serial] for serial in sorted(kept)})

    def without_frames(self) -> "Memory":
        domains = {number: domain.interrupted() for number, domain in self.domains.items()}
        return Memory(self.detector.without_frames(), domains)
