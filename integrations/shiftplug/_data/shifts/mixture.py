"""The stream as a mixture of domains: which distinct image is in which, and how domains begin, split, merge and end."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shiftplug._data.shifts.gaussian import MIN_IMAGES, SAMPLING_MARGIN, Gaussian, count_changed, smaller_mode

NO_DOMAIN, CLEAN = -1, 0

DECAY = 7 / 8  # of an image's part in the mixture weights, with each later image
_ABSENT_WEIGHT = 1e-3  # of a domain that has been away, so that a clear image of it goes there at once
_EM_ROUNDS = 3  # of expectation maximisation
_KEPT_FIRST, _KEPT_LAST = 128, 256  # images of a domain. A slow drift shows against the first
_PATIENCE = 64  # distinct images: a tiny domain that gets none of so many is forgotten
_SPLIT_EVERY = 16


@dataclass
class Mixture:
    """A working copy, for one batch. Its tensors have a row for each image, in order, and none is changed in place."""

    statistics: Tensor
    serials: Tensor  # negative for the images that it was given at the start
    frame_indices: Tensor
    labels: Tensor  # the number of the image's domain
    weights: Tensor  # a domain's mixture weight is the sum of its images'
    gaussians: dict[int, Gaussian]
    created: int  # the highest number so far
    threshold: float

    def weight_of(self, number: int) -> float:
        return float(self.weights @ (self.labels == number).float())

    def size_of(self, number: int) -> int:
        return int((self.labels == number).sum())

    def stacked(self) -> Gaussian:
        return Gaussian(*map(torch.stack, zip(*self.gaussians.values(), strict=True)))

    def assign(self, rows: Tensor) -> Tensor:
        """The likeliest domain of each of the next images, or NO_DOMAIN if it is too far from all."""
        if not self.gaussians:
            return self.labels.new_full((len(rows),), NO_DOMAIN)
        numbers, gaussians = self.labels.new_tensor([*self.gaussians]), self.stacked()
        members = (numbers[:, None] == self.labels).float()
        distances = gaussians.distance(rows)
        outside = distances > self.threshold**2 + SAMPLING_MARGIN * (1 + 1 / members.sum(1, keepdim=True))
        scores = likelihoods = gaussians.log_likelihood(distances).masked_fill(outside, -1e9)
        if len(numbers) > 1:  # each image's mixture weights come from the images before it and after it
            steps = torch.arange(len(rows), device="cpu")
            neighbours = ((1 - DECAY) * DECAY ** (steps - steps[:, None]).abs()).fill_diagonal_(0)
            earlier = (members @ self.weights)[:, None] * DECAY**steps + _ABSENT_WEIGHT
            scores = likelihoods + earlier.log()
            for _ in range(_EM_ROUNDS if len(rows) > 1 else 0):
                scores = likelihoods + (earlier + scores.softmax(0) @ neighbours).log()
        return numbers[scores.argmax(0)].masked_fill(outside.all(0), NO_DOMAIN)

    def append(self, rows: Tensor, serials: Tensor, frame_indices: Tensor, labels: Tensor) -> None:
        self.statistics, self.serials = torch.cat([self.statistics, rows]), torch.cat([self.serials, serials])
        self.frame_indices = torch.cat([self.frame_indices, frame_indices])
        self.labels = torch.cat([self.labels, labels])
        self.weights = torch.cat([self.weights, rows.new_zeros(len(rows))])

    def regroup(self, new: int) -> None:
        """After `new` images have been appended."""
        serial, created = int(self.serials[-1]) + 1, self.created
        present = sorted(set(self.labels[-new:].tolist()))
        for number in present:
            if number == NO_DOMAIN:
                continue
            self.refit(number)
            rows = (self.labels == number).nonzero()[:, 0]
            count = count_changed(self.statistics[rows], self.gaussians[number], self.threshold)
            every = _SPLIT_EVERY * (1 if len(rows) < 64 else 4)
            if count and self.serials[rows[-count]] >= 0:
                self.split(self.found(rows[-count:]))
            elif serial // every > (serial - new) // every:
                self.split(number)
        if NO_DOMAIN in present:
            self.split(self.found((self.labels == NO_DOMAIN).nonzero()[:, 0]))
        due = serial // _SPLIT_EVERY > (serial - new) // _SPLIT_EVERY
        for number in [n for n in self.gaussians if n > created or (due and n in present)]:
            if number in self.gaussians:
                self.merge(number)

    def found(self, rows: Tensor) -> int:
        """The number of a new domain, of these rows."""
        self.created += 1
        self.move(rows, self.created)
        return self.created

    def move(self, rows: Tensor, number: int) -> None:
        left = set(self.labels[rows].tolist()) - {NO_DOMAIN}
        self.labels = self.labels.index_fill(0, rows, number)
        for each in {*left, number}:
            self.refit(each)

    def refit(self, number: int) -> None:
        members = self.labels == number
        if not members.any():
            del self.gaussians[number]
        elif number != CLEAN or CLEAN not in self.gaussians:
            self.gaussians[number] = Gaussian.fit(self.statistics[members])

    def split(self, number: int) -> None:
        """Until each part has one mode."""
        rows = (self.labels == number).nonzero()[:, 0]
        if number != CLEAN and (part := smaller_mode(self.statistics[rows], self.gaussians[number])) is not None:
            self.split(self.found(rows[part]))
            self.split(number)

    def merge(self, number: int) -> None:
        """With the nearest other domain, if each is within `threshold` of the other. The older number stays."""
        own, others = self.gaussians[number], self.stacked()
        numbers = self.labels.new_tensor([*self.gaussians])
        sizes = (numbers[:, None] == self.labels).sum(1)
        distances = others.distance(own.mean)[:, 0].maximum(own.distance(others.mean[:, 0]))
        distances -= 1 / sizes + 1 / self.size_of(number)
        distances[(numbers == number) | (sizes.clamp(min=self.size_of(number)) < MIN_IMAGES)] = torch.inf
        if distances.min() < self.threshold**2:
            pair = number, int(numbers[distances.argmin()])
            kept, merged = sorted(pair, key=lambda each: (each != CLEAN and self.size_of(each) < MIN_IMAGES, each))
            self.move((self.labels == merged).nonzero()[:, 0], kept)

    def forget(self, pool: int, serial: int) -> None:
        """Bound the domains, and their images."""
        if not self.gaussians:
            return
        members = self.labels.new_tensor([*self.gaussians])[:, None] == self.labels
        ranks = members.cumsum(1)
        sizes, last = ranks[:, -1], torch.where(members, self.serials, -1).amax(1)
        idle = (serial - last > _PATIENCE) & (members.float() @ self.weights < _ABSENT_WEIGHT)
        claims = {
            number: (weight > 0.5, size >= MIN_IMAGES, latest)
            for number, size, latest, is_idle, weight in zip(
                self.gaussians,
                sizes.tolist(),
                last.tolist(),
                idle.tolist(),
                (members.float() @ self.weights).tolist(),
                strict=True,
            )
            if number != CLEAN and (size >= MIN_IMAGES or not is_idle)
        }
        numbers = {CLEAN, *sorted(claims, key=claims.__getitem__)[-pool:]}
        wanted = members.new_tensor([number in numbers for number in self.gaussians])
        if wanted.all() and sizes.max() < _KEPT_FIRST + _KEPT_LAST + _PATIENCE:
            return
        kept = (members & wanted[:, None] & ((ranks <= _KEPT_FIRST) | (ranks > sizes[:, None] - _KEPT_LAST))).any(0)
        self.gaussians = {number: each for number, each in self.gaussians.items() if number in numbers}
        self.statistics, self.serials, self.labels = self.statistics[kept], self.serials[kept], self.labels[kept]
        self.frame_indices, self.weights = self.frame_indices[kept], self.weights[kept]
