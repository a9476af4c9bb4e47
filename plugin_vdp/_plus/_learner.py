"""A domain's life: a first look, a race and gradient steps, and then settled. Nothing is changed in place."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from plugin_vdp._plus._backbone import Backbone
from plugin_vdp._plus._fit import Descent, Fitter
from plugin_vdp._plus._guard import Candidate, enter, one_sided, survivors
from plugin_vdp._plus._memory import Domain, Memory
from plugin_vdp._plus._options import Options, Preset
from plugin_vdp._plus._prompt import Prompt
from plugin_vdp._plus._signature import Signature

_SHARE = 0.5  # of the domain's own statistics under a prompt; the stored ones make up the rest


@dataclass(frozen=True)
class Meeting:
    """A window's domain, its logits, and how the candidates that are still racing did on it alone."""

    domain: Domain
    logits: Tensor
    latest: tuple[Candidate, ...] = ()


@dataclass(frozen=True)
class Learner:
    backbone: Backbone
    fitter: Fitter
    options: Options
    preset: Preset

    def answer(self, domain: Domain | None, images: Tensor) -> Tensor:
        """The leader's logits, under the statistics gathered so far. No image affects another's."""
        if domain is None:
            return self.backbone.blended(images, 0)[0]
        return self.backbone.under(domain.leader.prompt(images), domain.leader.statistics)

    def meet(self, memory: Memory, images: Tensor) -> Meeting:
        """Find a window's domain, and predict it. No gradient is taken."""
        signature = Signature.of(images)
        domain = memory.recall(images, signature, self.options.threshold)
        if domain is None:
            return self._first_look(memory, signature, images)

        if not domain.settled:
            domain = replace(domain, signature=domain.signature.joined(signature))
        if domain.settled or domain.runs:
            return Meeting(domain, self.answer(domain, images))
        entered = enter(self.backbone, images, [(each.prompt, each.share) for each in domain.candidates])
        leaders, logits = _led([(old.joined(new), z) for old, (new, z) in zip(domain.candidates, entered, strict=True)])
        return Meeting(replace(domain, candidates=leaders), logits, tuple(new for new, _ in entered))

    def learn(self, memory: Memory, meeting: Meeting, images: Tensor) -> Memory:
        memory = memory.entering(meeting.domain)
        if meeting.domain.settled:
            return memory
        return self._gather(memory, images) if meeting.domain.runs else self._descend(memory, meeting.latest, images)

    @property
    def _share(self) -> float:
        return 0.0 if not self.backbone.norms else 1.0 if self.options.without == "blend" else _SHARE

    def _first_look(self, memory: Memory, signature: Signature, images: Tensor) -> Meeting:
        number, trial = memory.met + 1, self.preset.trial
        prompt = self.fitter.propose(images, trial)
        if one_sided(self.backbone, prompt(images[:trial])):
            wary = self.fitter.propose(images, trial, wary=True)
            if not self.fitter.hopeless(wary(images[:trial])):
                leaders, logits = _led(enter(self.backbone, images, [(wary, 0.0)]))
                return Meeting(Domain(number, signature, wary, Descent.at(wary.theta), leaders, runs=True), logits)
        return self._open(memory, number, signature, prompt, images)

    def _open(self, memory: Memory, number: int, signature: Signature, prompt: Prompt, images: Tensor) -> Meeting:
        """Start the race: `source` and `norm` against what was proposed, with the domain-agnostic prompt added."""
        prompt, plain = replace(prompt, theta=prompt.theta + memory.agnostic), Prompt.blank(images)
        rivals = [] if self.options.without == "guard" else [0.0, 1.0] if self.backbone.norms else [0.0]
        ways = [(plain, share) for share in rivals if prompt.acts or share != self._share]
        leaders, logits = _led(enter(self.backbone, images, [*ways, (prompt, self._share)]))
        return Meeting(Domain(number, signature, prompt, Descent.at(prompt.theta), leaders), logits, leaders)

    def _descend(self, memory: Memory, latest: tuple[Candidate, ...], images: Tensor) -> Memory:
        """One window's share of the present domain's steps. After the last, the learned prompt joins the race."""
        domain, p, steps = memory.domains[0], self.preset, self.options.steps
        domain = replace(domain, seen=domain.seen + len(images))
        due = range(domain.descent.done, min(math.ceil(steps * domain.seen / p.learn), steps))
        if due:
            rates = [p.lr * (1 - 0.8 * step / steps) for step in due]
            domain = replace(domain, descent=self.fitter.descend(domain.start, domain.descent, images, rates, p.step))
        if due and due.stop == steps:
            learned = replace(domain.start, theta=domain.descent.theta)
            ((new, _),) = enter(self.backbone, images, [(learned, self._share)])
            domain = replace(domain, candidates=survivors([new] if self.options.without == "guard" else [*latest, new]))
            if self.options.without != "agnostic":
                memory = memory.taught(learned.theta - domain.start.theta + memory.agnostic)

        enough = p.race if len(domain.candidates) > 1 else p.settle
        return memory.entering(
            domain.settle() if domain.descent.done >= steps and domain.leader.count >= enough else domain
        )

    def _gather(self, memory: Memory, images: Tensor) -> Memory:
        """While classes come in runs, keep an even sample of the domain, and learn from it once it is varied."""
        domain, p = memory.domains[0], self.preset
        kept = memory.sample if len(memory.sample) else images[:0]
        seen, pooled = domain.seen + len(images), torch.cat([kept, images])
        weights = torch.ones(len(pooled))
        weights[: len(kept)] = max(domain.seen, 1) / max(len(kept), 1)  # each stands for that many images
        sample = pooled[weights.multinomial(min(p.learn, len(pooled)))]
        memory = replace(memory.entering(replace(domain, seen=seen)), sample=sample)
        if not domain.seen or (seen**2).bit_length() == (domain.seen**2).bit_length():  # look ever less often
            return memory

        for tried in (images, sample):
            if not one_sided(self.backbone, domain.start(tried[: p.learn])):
                met = self._open(memory, domain.number, domain.signature, self.fitter.propose(tried, p.trial), tried)
                memory = replace(memory, sample=images.new_empty(0))
                if tried is images:  # the runs are over
                    return self.learn(memory, met, images)
                memory = self._descend(memory.entering(replace(met.domain, seen=p.learn)), met.latest, sample)
                return memory.entering(replace(memory.domains[0], runs=True).settle())
        return memory


def _led(entered: list[tuple[Candidate, Tensor]]) -> tuple[tuple[Candidate, ...], Tensor]:
    """The survivors, and the leader's logits."""
    leaders = survivors([candidate for candidate, _ in entered])
    return leaders, next(logits for candidate, logits in entered if candidate is leaders[0])
