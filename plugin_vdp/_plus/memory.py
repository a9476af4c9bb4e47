"""All that `vdp-plus` learns: a bounded pool of domains, and what their prompts have in common."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from plugin_vdp._plus.learning.stages import Collecting, Domain
from plugin_vdp._plus.routing.repeats import Scenes
from plugin_vdp._plus.routing.shot import Shot

KEPT_PREDICTIONS = 64  # the predicted classes of the latest distinct images
_MAX_HELD_VALUES = 2**26  # in the images that all domains hold together: 256 MB
MIN_ESTABLISHED = 8  # distinct images. A domain with fewer is forgotten first, and as soon as it is rare:
_RARE_SHARE = 0.03  # it is then a few odd images, and would draw more of them away from their own domain


@dataclass(frozen=True)
class Memory:
    domains: tuple[Domain, ...]  # the most recently met first
    count: int  # of the domains so far, with those that were forgotten
    arrivals: int  # distinct images so far
    current: int  # the number of the domain that last filled most of the stream, or 0
    shifts: int  # how often that changed
    scenes: Scenes
    predictions: Tensor  # the classes of the latest distinct images
    theta_sums: Tensor  # over the learned prompts that the guard allowed: the sum of theta, and of its square
    learned_count: int
    shot: Shot

    @classmethod
    def empty(cls, theta: Tensor) -> "Memory":
        none = theta.new_empty(0)
        return cls(
            (), 0, 0, 0, 0, Scenes(none, none), none.long(), theta.new_zeros(2, len(theta)), 0, Shot(none, none, 0, 0)
        )

    @property
    def agnostic(self) -> Tensor:
        """The domain-agnostic prompt: each number's mean, kept as far as the domains agree on it."""
        mean, square = self.theta_sums / (self.learned_count + 1)  # as if one more domain had learned nothing
        return mean**3 / (square + 1e-12)

    def with_predictions(self, logits: Tensor) -> "Memory":
        return replace(self, predictions=torch.cat([self.predictions, logits.argmax(1)])[-KEPT_PREDICTIONS:])

    def with_domain(self, domain: Domain) -> "Memory":
        """With `domain` in place of its earlier self."""
        return replace(self, domains=tuple(domain if old.number == domain.number else old for old in self.domains))

    def with_progress(self, domain: Domain) -> "Memory":
        """The same, after work on it. If it has just learned a prompt, that joins the domain-agnostic one."""
        memory = self.with_domain(domain)
        rounds = next((old.rounds for old in self.domains if old.number == domain.number), 0)
        if domain.rounds == rounds or not domain.prompt.adjusts:
            return memory
        sums = self.theta_sums + torch.stack([domain.prompt.theta, domain.prompt.theta.square()])
        return replace(memory, theta_sums=sums, learned_count=self.learned_count + 1)

    def without_frames(self, window: int) -> "Memory":
        """With no image and no thumbnail."""
        blank, domains = Memory.empty(self.theta_sums[0]), tuple(each.without_frames(window) for each in self.domains)
        return replace(self, domains=domains, scenes=blank.scenes, shot=blank.shot)

    def bounded(self, pool: int, sample_size: Callable[[Domain], int]) -> "Memory":
        """With at most `pool` domains, and few enough images. Those that were away longest give way."""
        young = {d.number for d in self.domains[1:] if len(d.members) < MIN_ESTABLISHED}
        # One with no share at all has not faded: it lost the stream to a change of light, and may get it back.
        worth_keeping = (d for d in self.domains if d.number not in young or not 0 < d.share < _RARE_SHARE)
        by_claim = sorted(worth_keeping, key=lambda domain: domain.number in young)
        numbers, kept, held = {domain.number for domain in by_claim[:pool]}, [], 0
        for domain in (each for each in self.domains if each.number in numbers):
            members, stage = domain.members.trimmed(sample_size(domain)), domain.stage
            if held > _MAX_HELD_VALUES and len(members.images):
                members, stage = members.trimmed(0), Collecting(len(members), domain.prompt)
            held += members.images.numel()
            kept.append(domain if members is domain.members else replace(domain, members=members, stage=stage))
        return replace(self, domains=tuple(kept))
