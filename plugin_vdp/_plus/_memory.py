"""All that `vdp-plus` learns: a bounded pool of domains, and what their prompts have in common."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from plugin_vdp._plus._fit import Descent
from plugin_vdp._plus._guard import Candidate
from plugin_vdp._plus._prompt import Prompt
from plugin_vdp._plus._signature import Signature

_RUNS = 2.5  # times the threshold, where classes come in runs: the next class is no shift


@dataclass(frozen=True)
class Domain:
    number: int  # from 1, in the order met
    signature: Signature
    start: Prompt  # before any gradient step
    descent: Descent
    candidates: tuple[Candidate, ...]  # the leader, which predicts, is first
    seen: int = 0  # images, until it settled
    settled: bool = False
    runs: bool = False  # whether it began with a few classes only

    @property
    def leader(self) -> Candidate:
        return self.candidates[0]

    def settle(self) -> "Domain":
        return replace(self, candidates=self.candidates[:1], settled=True)


@dataclass(frozen=True)
class Memory:
    domains: tuple[Domain, ...]  # the most recently met first
    met: int
    shifts: int
    waiting: Tensor  # images of small batches, until they fill a window
    sample: Tensor  # of the present domain, while its classes come in runs
    lessons: Tensor  # over the domains learned: the sum of what the steps changed, and of its square
    learned: int

    @classmethod
    def empty(cls, theta: Tensor) -> "Memory":
        return cls((), 0, 0, theta.new_empty(0), theta.new_empty(0), theta.new_zeros(2, len(theta)), 0)

    @property
    def agnostic(self) -> Tensor:
        """The domain-agnostic prompt: each number's mean change, kept as far as the domains agree on it."""
        mean, square = self.lessons / (self.learned + 1)  # as if one more domain had changed nothing
        return mean**3 / (square + 1e-12)

    def present(self, images: Tensor) -> Domain | None:
        """The latest domain with images of this shape."""
        return next((domain for domain in self.domains if domain.signature.fits(images)), None)

    def recall(self, images: Tensor, signature: Signature, threshold: float) -> Domain | None:
        """The present domain while it matches, or else the nearest that does."""
        gaps = [(d.signature.distance(signature), d) for d in self.domains if d.signature.fits(images)]
        if not gaps:
            return None
        gap, latest = gaps[0]
        if latest is self.domains[0] and gap <= threshold * (_RUNS if latest.runs else 1):
            return latest
        gap, nearest = min(gaps, key=lambda pair: pair[0])
        return nearest if gap <= threshold else None

    def entering(self, domain: Domain) -> "Memory":
        """With `domain` as the present one."""
        others = tuple(other for other in self.domains if other.number != domain.number)
        shifted = bool(self.domains) and self.domains[0].number != domain.number
        return replace(
            self,
            domains=(domain, *others),
            met=max(self.met, domain.number),
            shifts=self.shifts + shifted,
            sample=self.sample.new_empty(0) if shifted else self.sample,
        )

    def taught(self, change: Tensor) -> "Memory":
        return replace(self, lessons=self.lessons + torch.stack([change, change**2]), learned=self.learned + 1)
