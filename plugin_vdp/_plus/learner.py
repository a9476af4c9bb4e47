"""A domain's life: first repairs, gradient steps and a comparison of candidates, then settled. Nothing is mutated."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from plugin_vdp._plus.backbone import Backbone
from plugin_vdp._plus.fit import AdamState, PromptFitter
from plugin_vdp._plus.guard import Candidate, has_few_classes, survivors, try_candidates
from plugin_vdp._plus.memory import Domain, Memory
from plugin_vdp._plus.options import Options, Preset
from plugin_vdp._plus.prompt import Prompt
from plugin_vdp._plus.signature import Signature

_SHARE = 0.5  # of the domain's own statistics under a prompt; the stored ones make up the rest


@dataclass(frozen=True)
class WindowResult:
    """A window's domain, its logits, and how the candidates that are still compared did on it alone."""

    domain: Domain
    logits: Tensor
    latest: tuple[Candidate, ...] = ()


@dataclass(frozen=True)
class DomainLearner:
    backbone: Backbone
    fitter: PromptFitter
    options: Options
    preset: Preset

    def answer(self, domain: Domain | None, images: Tensor) -> Tensor:
        """The leader's logits, under the statistics gathered so far. No image affects another's."""
        if domain is None:
            return self.backbone.blended(images, 0)[0]
        return self.backbone.run_with_statistics(domain.leader.prompt(images), domain.leader.statistics)

    def predict_window(self, memory: Memory, images: Tensor) -> WindowResult:
        """Find a window's domain, and predict it. No gradient is taken."""
        signature = Signature.of(images)
        domain = memory.recall(images, signature, self.options.threshold)
        if domain is None:
            return self._start_domain(memory, signature, images)

        if not domain.settled:
            domain = replace(domain, signature=domain.signature.joined(signature))
        if domain.settled or domain.class_runs:
            return WindowResult(domain, self.answer(domain, images))
        tried = try_candidates(self.backbone, images, [(each.prompt, each.share) for each in domain.candidates])
        leaders, logits = _with_leader_logits(
            [(old.joined(new), logits) for old, (new, logits) in zip(domain.candidates, tried, strict=True)]
        )
        return WindowResult(replace(domain, candidates=leaders), logits, tuple(new for new, _ in tried))

    def learn(self, memory: Memory, result: WindowResult, images: Tensor) -> Memory:
        memory = memory.with_current(result.domain)
        if result.domain.settled:
            return memory
        if result.domain.class_runs:
            return self._collect_sample(memory, images)
        return self._descend(memory, result.latest, images)

    @property
    def _share(self) -> float:
        return 0.0 if not self.backbone.norms else 1.0 if self.options.without == "blend" else _SHARE

    def _start_domain(self, memory: Memory, signature: Signature, images: Tensor) -> WindowResult:
        number, trial = memory.count + 1, self.preset.trial
        prompt = self.fitter.propose(images, trial)
        if has_few_classes(self.backbone, prompt(images[:trial])):
            cautious = self.fitter.propose(images, trial, few_classes=True)
            if not self.fitter.statistics_unusable(cautious(images[:trial])):
                leaders, logits = _with_leader_logits(try_candidates(self.backbone, images, [(cautious, 0.0)]))
                domain = Domain(number, signature, cautious, AdamState.at(cautious.theta), leaders, class_runs=True)
                return WindowResult(domain, logits)
        return self._start_comparison(memory, number, signature, prompt, images)

    def _start_comparison(
        self, memory: Memory, number: int, signature: Signature, prompt: Prompt, images: Tensor
    ) -> WindowResult:
        """Start comparing: `source` and `norm` against what was proposed, with the domain-agnostic prompt added."""
        prompt, plain = replace(prompt, theta=prompt.theta + memory.agnostic), Prompt.blank(images)
        rivals = [] if self.options.without == "guard" else [0.0, 1.0] if self.backbone.norms else [0.0]
        prompts_and_shares = [(plain, share) for share in rivals if prompt.changes_images or share != self._share]
        leaders, logits = _with_leader_logits(
            try_candidates(self.backbone, images, [*prompts_and_shares, (prompt, self._share)])
        )
        return WindowResult(Domain(number, signature, prompt, AdamState.at(prompt.theta), leaders), logits, leaders)

    def _descend(self, memory: Memory, latest: tuple[Candidate, ...], images: Tensor) -> Memory:
        """One window's share of the present domain's steps. After the last, the learned prompt becomes a candidate."""
        domain, preset, steps = memory.domains[0], self.preset, self.options.steps
        domain = replace(domain, seen=domain.seen + len(images))
        due = range(domain.adam_state.steps, min(math.ceil(steps * domain.seen / preset.learn), steps))
        if due:
            rates = [preset.lr * (1 - 0.8 * step / steps) for step in due]
            domain = replace(
                domain, adam_state=self.fitter.descend(domain.start, domain.adam_state, images, rates, preset.step)
            )
        if due and due.stop == steps:
            learned = replace(domain.start, theta=domain.adam_state.theta)
            ((new, _),) = try_candidates(self.backbone, images, [(learned, self._share)])
            domain = replace(domain, candidates=survivors([new] if self.options.without == "guard" else [*latest, new]))
            if self.options.without != "agnostic":
                memory = memory.with_change(learned.theta - domain.start.theta + memory.agnostic)

        enough = preset.compare if len(domain.candidates) > 1 else preset.settle
        return memory.with_current(
            domain.settle() if domain.adam_state.steps >= steps and domain.leader.count >= enough else domain
        )

    def _collect_sample(self, memory: Memory, images: Tensor) -> Memory:
        """While classes come in runs, keep an even sample of the domain, and learn from it once it is varied."""
        domain, preset = memory.domains[0], self.preset
        kept = memory.sample if len(memory.sample) else images[:0]
        seen, pooled = domain.seen + len(images), torch.cat([kept, images])
        weights = torch.ones(len(pooled))
        weights[: len(kept)] = max(domain.seen, 1) / max(len(kept), 1)  # each stands for that many images
        sample = pooled[weights.multinomial(min(preset.learn, len(pooled)), generator=self.fitter.generator)]
        memory = replace(memory.with_current(replace(domain, seen=seen)), sample=sample)
        if not _is_due(domain.seen, seen):
            return memory

        for tried in (images, sample):
            if not has_few_classes(self.backbone, domain.start(tried[: preset.learn])):
                result = self._start_comparison(
                    memory, domain.number, domain.signature, self.fitter.propose(tried, preset.trial), tried
                )
                memory = replace(memory, sample=images.new_empty(0))
                if tried is images:  # the runs are over
                    return self.learn(memory, result, images)
                memory = self._descend(
                    memory.with_current(replace(result.domain, seen=preset.learn)), result.latest, sample
                )
                return memory.with_current(replace(memory.domains[0], class_runs=True).settle())
        return memory


def _with_leader_logits(tried: list[tuple[Candidate, Tensor]]) -> tuple[tuple[Candidate, ...], Tensor]:
    """The survivors, and the leader's logits."""
    leaders = survivors([candidate for candidate, _ in tried])
    return leaders, next(logits for candidate, logits in tried if candidate is leaders[0])


def _is_due(before: int, now: int) -> bool:
    """Whether the count of images has passed a power of the square root of 2, so that checks come ever less often."""
    return before > 0 and (now**2).bit_length() > (before**2).bit_length()
