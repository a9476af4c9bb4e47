"""All that `vdp-plus` learns: a bounded pool of domains, and what their prompts have in common."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from plugin_vdp._plus.fit import AdamState
from plugin_vdp._plus.guard import Candidate
from plugin_vdp._plus.prompt import Prompt
from plugin_vdp._plus.signature import Signature

_CLASS_RUN_TOLERANCE = 2.5  # times the threshold, where classes come in runs: the next class is no shift


@dataclass(frozen=True)
class Domain:
    number: int  # from 1, in the order met
    signature: Signature
    start: Prompt  # before any gradient step
    adam_state: AdamState
    candidates: tuple[Candidate, ...]  # the leader, which predicts, is first
    seen: int = 0  # images, until it settled
    settled: bool = False
    class_runs: bool = False  # whether it began with a few classes only

    @property
    def leader(self) -> Candidate:
        return self.candidates[0]

    def settle(self) -> "Domain":
        return replace(self, candidates=self.candidates[:1], settled=True)


@dataclass(frozen=True)
class Memory:
    domains: tuple[Domain, ...]  # the most recently met first
    count: int  # of the domains so far, with those that were forgotten
    shifts: int
    waiting: Tensor  # images of small batches, until they fill a window
    sample: Tensor  # of the present domain, while its classes come in runs
    change_sums: Tensor  # over the domains learned: the sum of what the steps changed, and of its square
    fitted_count: int

    @classmethod
    def empty(cls, theta: Tensor) -> "Memory":
        return cls((), 0, 0, theta.new_empty(0), theta.new_empty(0), theta.new_zeros(2, len(theta)), 0)

    @property
    def agnostic(self) -> Tensor:
        """The domain-agnostic prompt: each number's mean change, kept as far as the domains agree on it."""
        mean, square = self.change_sums / (self.fitted_count + 1)  # as if one more domain had changed nothing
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
        if latest is self.domains[0] and gap <= threshold * (_CLASS_RUN_TOLERANCE if latest.class_runs else 1):
            return latest
        gap, nearest = min(gaps, key=lambda pair: pair[0])
        return nearest if gap <= threshold else None

    def with_current(self, domain: Domain) -> "Memory":
        """With `domain` as the present one."""
        others = tuple(other for other in self.domains if other.number != domain.number)
        shifted = bool(self.domains) and self.domains[0].number != domain.number
        return replace(
            self,
            domains=(domain, *others),
            count=max(self.count, domain.number),
            shifts=self.shifts + shifted,
            sample=self.sample.new_empty(0) if shifted else self.sample,
        )

    def with_change(self, change: Tensor) -> "Memory":
        return replace(
            self, change_sums=self.change_sums + torch.stack([change, change**2]), fitted_count=self.fitted_count + 1
        )
