"""The detector: it gives each image of a stream to a domain, and counts the shifts from one domain to another."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor, nn

from shiftplug._data.shifts.gaussian import Gaussian
from shiftplug._data.shifts.mixture import DECAY, NO_DOMAIN, Mixture
from shiftplug._data.shifts.router import Router
from shiftplug._data.shifts.scenes import Frame, Scenes, thumbnails_of
from shiftplug._data.shifts.statistics import image_statistics, usual_std

_CHUNK = 128  # frames that are compared with each other at once
_REPEAT_WEIGHT = 1 / 16  # of a frame that repeats a scene, beside a distinct image
_FADED, _LEADING = 0.1, 0.5  # mixture weights. A shift: the current domain is under one, and another over the other
_FADE_FRAMES = 16  # a new domain that begins this soon after a shift is still that shift
_KEPT_STARTS = 64


@dataclass(frozen=True, eq=False)
class Domains:
    """The domains of a stream of images of one shape, found from image statistics alone. It is never changed.

    Its fields are tensors and ints of bounded size, so `Domains(**fields)` restores it. It computes on the CPU.
    """

    statistics: Tensor  # these five have a row for each distinct image that is remembered: see Mixture
    serials: Tensor
    frame_indices: Tensor
    labels: Tensor
    weights: Tensor
    domain_numbers: Tensor  # these three have a row for each domain
    means: Tensor
    whitenings: Tensor
    thumbnails: Tensor  # these five are the Scenes
    scene_statistics: Tensor
    scene_serials: Tensor
    steady: int
    changed: int
    shift_starts: Tensor  # the frame at which each of the latest shifts began
    shifts: int = 0
    frames: int = 0
    arrivals: int = 0  # distinct images so far
    created: int = 0  # the highest number so far
    current: int = NO_DOMAIN  # the domain that last filled most of the stream

    @classmethod
    def empty(cls) -> "Domains":
        """Before any image."""
        none = torch.empty(0, dtype=torch.float32, device="cpu")
        ints = none.long()
        return cls(none, ints, ints, ints, none, ints, none, none, none, none, ints, 0, 0, ints)

    @classmethod
    def known(cls, statistics: Mapping[int, Tensor]) -> "Domains":
        """With these domains, given as rows of `image_statistics` by number. Number 0 is for clean images."""
        mixture = cls.empty()._mixture(0)
        for number, rows in statistics.items():
            before = mixture.labels.new_full((len(rows),), -1)
            mixture.append(_scaled(rows), before, before, torch.full_like(before, number))
            mixture.refit(number)
        mixture.created = max(statistics, default=0)
        return cls.empty()._with(mixture)

    @property
    def numbers(self) -> list[int]:
        """Of the domains that exist."""
        return self.domain_numbers.tolist()

    def members(self, number: int) -> Tensor:
        """The serial numbers of the distinct images that are now in a domain, in order: at least its latest 256."""
        return self.serials[(self.labels == number) & (self.serials >= 0)]

    def without_frames(self) -> "Domains":
        """Without the thumbnails of recent scenes, for a file that is shared."""
        return replace(self, **{name: getattr(self.empty(), name) for name in Scenes._fields})

    def router(self) -> nn.Module:
        """A module from `image_statistics` to each image's domain, or -1 if it is unlike the images that were met."""
        return Router(self._on_cpu()._mixture(0)).to(self.statistics.device)

    @torch.no_grad()
    def observe(self, images: Tensor, threshold: float = 0.5, pool: int = 32) -> tuple["Domains", Tensor, Tensor]:
        """The detector after a batch; each image's domain, or -1; and its serial number, or -1 if it is a repeat.

        Args:
            images: Floats (N, C, H, W) on the [0, 1] scale.
            threshold: The change that is a shift, in standard deviations between images.
            pool: The most domains to remember. A tiny one, or the longest unused, is forgotten first.
        """
        with torch.autocast(images.device.type, enabled=False), torch.autocast("cpu", enabled=False):
            images = images.float()
            domains, numbers, serials = self.observe_rows(
                _scaled(image_statistics(images)), thumbnails_of(images), threshold, pool
            )
        return domains, numbers.to(images.device), serials.to(images.device)

    def observe_rows(self, rows, thumbnails, threshold=0.5, pool=32):
        domains, frames = self._on_cpu(), []
        mixture = domains._mixture(threshold)
        for chunk, small in zip(rows.split(_CHUNK), thumbnails.split(_CHUNK), strict=True):
            scenes = Scenes(*(getattr(domains, name) for name in Scenes._fields))
            scenes, found = scenes.follow(small, chunk, domains.arrivals, threshold)
            domains, frames = replace(domains, **scenes._asdict()), frames + found
            starts = sorted(
                {0, *(row + after for row, each in enumerate(found) if each.changed for after in (0, 1))} - {len(found)}
            )
            for start, end in zip(starts, [*starts[1:], len(found)], strict=True):
                domains = domains._after(mixture, chunk[start:end], found[start:end])
        scenes = mixture.labels.new_tensor([frame.scene for frame in frames])
        numbers = mixture.labels[_rows_of(mixture, scenes)]
        mixture.forget(pool, domains.arrivals)
        numbers = numbers.new_tensor([n if n in mixture.gaussians else NO_DOMAIN for n in numbers.tolist()])
        return domains._with(mixture), numbers, scenes.new_tensor([f.scene if f.distinct else -1 for f in frames])

    def _after(self, mixture: Mixture, rows: Tensor, frames: list[Frame]) -> "Domains":
        ints, changed = mixture.labels.new_tensor, frames[0].changed
        distinct = ints([row for row, frame in enumerate(frames) if frame.distinct])
        if len(distinct):
            serials, rows = self.arrivals + torch.arange(len(distinct), device="cpu"), rows[distinct]
            if changed:
                before = int(mixture.labels[mixture.weights.argmax()])
                mixture.weights = torch.zeros_like(mixture.weights)
            mixture.append(rows, serials, self.frames + distinct - max(changed - 1, 0), mixture.assign(rows))
            if changed and int(mixture.labels[-1]) in (before, NO_DOMAIN):
                mixture.found(ints([len(mixture.labels) - 1]))
            elif not changed:
                mixture.regroup(len(distinct))
        kept = rows.new_tensor([0 if f.changed else DECAY if f.distinct else DECAY**_REPEAT_WEIGHT for f in frames])
        later = torch.cat([kept, kept.new_ones(1)]).flip(0).cumprod(0).flip(0)
        mixture.weights = (mixture.weights * later[0]).index_add(
            0, _rows_of(mixture, ints([f.scene for f in frames])), later.diff()
        )
        mixture.weights = torch.nn.functional.threshold(mixture.weights, 1e-12, 0)
        return replace(self, frames=self.frames + len(frames), arrivals=self.arrivals + len(distinct))._counted(mixture)

    def _counted(self, mixture: Mixture) -> "Domains":
        total = float(mixture.weights.sum())
        if mixture.weight_of(self.current) > _FADED * total:
            return self
        leader = max(mixture.gaussians, key=mixture.weight_of)
        if mixture.weight_of(leader) < _LEADING * total:
            return self
        if self.current not in mixture.gaussians:
            return replace(self, current=leader)
        previous = int(self.shift_starts[-1]) if self.shifts else 0
        since = mixture.frame_indices > previous
        old, new = (
            g.log_likelihood(g.distance(mixture.statistics[since]))
            for g in (mixture.gaussians[self.current], mixture.gaussians[leader])
        )
        if not since.any():
            return replace(self, current=leader)
        start = mixture.frame_indices[since].flip(0)[(new - old).flip(0).cumsum(0).argmax()]
        if self.shifts and start - previous < _FADE_FRAMES and leader > self.current:
            return replace(self, current=leader)
        starts = torch.cat([self.shift_starts, start[None]])[-_KEPT_STARTS:]
        return replace(self, current=leader, shifts=self.shifts + 1, shift_starts=starts)

    def _on_cpu(self) -> "Domains":
        if self.statistics.is_cpu:
            return self
        return replace(self, **{f.name: getattr(self, f.name).cpu() for f in fields(self) if f.type is Tensor})

    def _mixture(self, threshold: float) -> Mixture:
        gaussians = dict(zip(self.numbers, map(Gaussian, self.means, self.whitenings), strict=True))
        images = self.statistics, self.serials, self.frame_indices, self.labels, self.weights
        return Mixture(*images, gaussians, self.created, threshold)

    def _with(self, mixture: Mixture) -> "Domains":
        shared = {name: value for name, value in vars(mixture).items() if name not in ("gaussians", "threshold")}
        means, whitenings = mixture.stacked() if mixture.gaussians else (self.means, self.whitenings)
        numbers = mixture.labels.new_tensor([*mixture.gaussians])
        return replace(self, **shared, domain_numbers=numbers, means=means, whitenings=whitenings)


def _rows_of(mixture: Mixture, serials: Tensor) -> Tensor:
    return torch.searchsorted(mixture.serials, serials).clamp(max=len(mixture.serials) - 1)


def _scaled(statistics: Tensor) -> Tensor:
    return (statistics.float() / usual_std(statistics.shape[1], statistics.device)).cpu().nan_to_num(0, 0, 0)
