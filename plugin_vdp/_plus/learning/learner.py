"""Moves a domain from stage to stage, in pieces of work that fit a budget. Nothing is mutated."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import torch
from torch import Tensor

from plugin_vdp._plus.answers import uncertainty
from plugin_vdp._plus.backbone import Backbone, chunk_size, pooled
from plugin_vdp._plus.learning import classes, guard
from plugin_vdp._plus.learning.alignment import MIN_DEPTH, Alignment
from plugin_vdp._plus.learning.descent import Descent
from plugin_vdp._plus.learning.guard import Trial
from plugin_vdp._plus.learning.stages import (
    Collecting,
    Comparing,
    Domain,
    Learning,
    Measuring,
    Provisional,
    Searching,
    Settled,
    Stage,
)
from plugin_vdp._plus.options import Options, Preset
from plugin_vdp._plus.prompt.suggest import PARTS, centred, suggest
from plugin_vdp._plus.prompt.transform import FAMILIES, Prompt, split

_GRADIENT_COST = 2  # in passes of the model
_MIN_PART_GAIN = 0.05  # for a smaller one, the steps do better without the part
_MIN_PER_IMAGE_GAIN = 0.25  # exposure that is set for each image also takes away some of what it shows
_STATISTICS_SHARE = 0.5  # of a domain's own BatchNorm statistics; the stored ones make up the rest
_RARE_IMAGES, _RARE_SHARE = 16, 0.1  # a domain below both may be a few odd images, and gets no work
_MAX_SAMPLE_VALUES = 2**24  # in the images that a domain holds while it learns
_MIN_SAMPLE = 4  # images, however large

Progress = tuple[Domain, int]  # a domain after a piece of work, and the passes that it took


def has_work(domain: Domain) -> bool:
    match domain.stage:
        case Collecting(needed):
            ready = len(domain.members) >= needed
        case Provisional():
            ready = domain.members.is_full
        case stage:
            ready = not isinstance(stage, Settled)
    rare = len(domain.members) < _RARE_IMAGES and domain.share < _RARE_SHARE
    return ready and not rare and len(domain.members.images) > 0


def sample_size(domain: Domain, preset: Preset) -> int:
    """How many of its latest images a domain holds."""
    if isinstance(domain.stage, Settled):
        return 0
    affordable = max(_MAX_SAMPLE_VALUES // domain.members.images.shape[1:].numel(), _MIN_SAMPLE)
    return min(max(preset.compare, preset.window), affordable)


@dataclass(frozen=True)
class Learner:
    backbone: Backbone
    reference: Tensor  # the statistics of the source data
    options: Options
    preset: Preset
    agnostic: Tensor  # the domain-agnostic prompt
    generator: torch.Generator
    skipped: tuple[str, ...] = ()  # parts that the search leaves out

    piece_cost: ClassVar[int] = 1  # on top of its passes: work on one image takes far longer than its share of a batch
    min_depth: ClassVar[float] = MIN_DEPTH
    parts: ClassVar[tuple[str, ...]] = PARTS

    @cached_property
    def alignment(self) -> Alignment:
        return Alignment.of(self.backbone, self.reference, self.min_depth)

    @property
    def _statistics_share(self) -> float:
        return 1.0 if self.options.without == "blend" else _STATISTICS_SHARE

    def share_out(self, domains: list[Domain], budget: int) -> list[Domain]:
        """The domains after at most `budget` passes of one image through the model.

        Searches come first, since they are short and gain the most.
        """
        domains = list(domains)
        for stages in (Collecting | Searching, Stage):
            for index, domain in enumerate(domains):
                while isinstance(domain.stage, stages) and has_work(domain) and budget >= _least_cost(domain):
                    domain, cost = self._next_piece(domain, budget)
                    budget -= cost + self.piece_cost * (cost > 0)
                domains[index] = domain
        return domains

    def _next_piece(self, domain: Domain, budget: int) -> Progress:
        match domain.stage:
            case Collecting(_, rival):
                images = domain.members.images[-self.preset.search :].clone()
                return replace(domain, stage=Searching(images, rival, 0, (Trial.of(Prompt.blank(images)),))), 0
            case Searching() as stage:
                return self._search(domain, stage, budget)
            case Learning(descent):
                return self._learn(domain, descent, budget)
            case Comparing() as stage:
                return self._compare(domain, stage, budget)
            case Measuring() as stage:
                return self._measure(domain, stage, budget)
            case Provisional():
                return self._start_round(domain, domain.prompt), 0
            case Settled():
                return domain, 0

    def _search(self, domain: Domain, stage: Searching, budget: int) -> Progress:
        *kept, last = stage.trials
        if len(last.logits) < len(stage.images):
            last, cost = self._continued(last, stage.images, budget)
            finished = len(last.logits) == len(stage.images)
            if finished and kept and self._gain(last, kept[-1]) < _least_gain(last, kept[-1]):
                return replace(domain, stage=replace(stage, trials=tuple(kept))), cost
            return replace(domain, stage=replace(stage, trials=(*kept, last))), cost

        if stage.parts_tried > len(self.parts):
            return self._after_search(domain, stage), 0
        if stage.parts_tried == len(self.parts):
            tried = stage.rival if stage.rival.changes_images else None
        elif {self.options.without, *self.skipped} & set((part := self.parts[stage.parts_tried]).split()):
            tried = None
        else:
            tried = self._suggested(part, last.prompt, domain.members.images)
        trials = (*stage.trials, Trial.of(tried)) if tried else stage.trials
        return replace(domain, stage=replace(stage, parts_tried=stage.parts_tried + 1, trials=trials)), self.piece_cost

    def _suggested(self, part: str, prompt: Prompt, sample: Tensor) -> Prompt | None:
        return suggest(part, prompt, sample, self.agnostic)

    def _after_search(self, domain: Domain, stage: Searching) -> Domain:
        """Search again each time that the domain has doubled, until it has a window of images to learn from."""
        best, count = stage.trials[-1].prompt, len(domain.members)
        domain = self._answering_with(domain, self._winner(stage.trials))
        if count < self.preset.window:
            return replace(domain, stage=Collecting(min(2 * count, self.preset.window), best))
        return self._start_round(domain, best)

    def _start_round(self, domain: Domain, prompt: Prompt) -> Domain:
        sample = domain.members.images
        return replace(domain, stage=self._learning_or_next(Descent.at(centred(prompt, sample)), sample))

    def _learn(self, domain: Domain, descent: Descent, budget: int) -> Progress:
        sample, size = domain.members.images, self.preset.step
        count = min(size - len(descent.pending), budget // _GRADIENT_COST, chunk_size(sample))
        images = sample[torch.randperm(len(sample), generator=self.generator)[:count]]
        descent = descent.with_gradients(images, size, self.backbone, self.alignment, self._uncertainty)
        if len(descent.pending) >= size:
            descent = descent.stepped(self.preset.lr, self.options.steps, self._free(descent.theta))
        return replace(domain, stage=self._learning_or_next(descent, sample)), _GRADIENT_COST * len(images)

    def _uncertainty(self, logits: Tensor) -> Tensor:
        return uncertainty(logits)

    def _free(self, theta: Tensor) -> Tensor:
        """1 for each number that may be learned."""
        free = torch.ones_like(theta)
        for name in FAMILIES.get(self.options.without or "", ()):
            split(free)[name].zero_()
        return free

    def _learning_or_next(self, descent: Descent, sample: Tensor) -> Learning | Comparing:
        if descent.steps < self.options.steps:
            return Learning(descent)
        searched = [descent.start] * descent.start.changes_images
        trials = map(Trial.of, [Prompt.blank(sample), *searched, *[descent.prompt] * (descent.steps > 0)])
        return Comparing(sample[-self.preset.compare :].clone(), tuple(trials))

    def _compare(self, domain: Domain, stage: Comparing, budget: int) -> Progress:
        trials = list(stage.trials)
        for index, trial in enumerate(trials):
            if len(trial.logits) < len(stage.images):
                trials[index], cost = self._continued(trial, stage.images, budget)
                return replace(domain, stage=replace(stage, trials=tuple(trials))), cost

        if len(trials) > 1 and self.options.steps and self.options.without != "guard":
            *others, learned = trials
            trials = trials if self._has_learned(learned, self._winner(others)) else others
        return self._after_comparing(domain, stage, self._winner(trials)), 0

    def _after_comparing(self, domain: Domain, stage: Comparing, winner: Trial) -> Domain:
        domain = self._answering_with(domain, winner)
        varied = classes.may_cover_the_classes(winner.logits)
        if not (varied and self.backbone.norms) or self.options.without == "statistics":
            return _after_round(domain)
        fresh = Trial.of(winner.prompt)
        return replace(domain, stage=Measuring(stage.images, winner.logits, fresh, fresh))

    def _measure(self, domain: Domain, stage: Measuring, budget: int) -> Progress:
        share = self._statistics_share
        if len(stage.blended.logits) < len(stage.images):
            blended, cost = self._continued_blend(stage.blended, stage.images, budget, share, depth=1)
            return replace(domain, stage=replace(stage, blended=blended)), cost

        helps = self.options.without == "guard" or guard.statistics_help(stage.blended, stage.logits_to_beat)
        if helps and not classes.covers_classes_evenly(stage.logits_to_beat):
            if len(stage.early.logits) < len(stage.images):
                early, cost = self._continued_blend(stage.early, stage.images, budget, 1, classes.EARLY_DEPTH)
                return replace(domain, stage=replace(stage, early=early)), cost
            helps = classes.cover_the_classes(stage.early.logits, stage.blended.logits)
        if helps:
            domain = replace(domain, statistics=self.backbone.stored().lerp(stage.blended.statistics, share))
        return _after_round(domain), 0

    def _continued_blend(
        self, trial: Trial, images: Tensor, budget: int, share: float, depth: float
    ) -> tuple[Trial, int]:
        """As `_continued`, but the model runs on the statistics as they are measured."""
        images = _next_images(trial, images, budget)
        earlier = trial.statistics if len(trial.logits) else self.backbone.stored()
        weight = len(images) / (len(trial.logits) + len(images))
        logits, statistics = self.backbone.blend(trial.prompt(images), earlier, weight, share, depth)
        return Trial(trial.prompt, statistics, torch.cat([trial.logits, logits.float()])), len(images)

    def _continued(self, trial: Trial, images: Tensor, budget: int) -> tuple[Trial, int]:
        """`trial` after the next few of `images`, and their number."""
        images = _next_images(trial, images, budget)
        logits, statistics = self._measured(trial.prompt(images))
        if len(trial.logits):
            statistics = pooled(trial.statistics, statistics, len(images) / (len(trial.logits) + len(images)))
        return Trial(trial.prompt, statistics, torch.cat([trial.logits, logits.float()])), len(images)

    def _measured(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and statistics like those of `reference`."""
        return self.backbone.measure(images, self.reference, self.min_depth)

    def _winner(self, trials: Sequence[Trial]) -> Trial:
        """The best of those that are clearly better than the first, which is the plain input; or else that one."""
        plain, *others = trials
        if self.options.without == "guard":
            return trials[-1]
        allowed = [trial for trial in others if self._is_clearly_better(trial, plain)]
        return max(allowed, key=lambda trial: self._gain(trial, plain), default=plain)

    def _gain(self, trial: Trial, over: Trial) -> float:
        return guard.gain(trial, over, self.alignment)

    def _is_clearly_better(self, trial: Trial, plain: Trial) -> bool:
        return guard.is_clearly_better(trial, plain, self.alignment)

    def _has_learned(self, learned: Trial, searched: Trial) -> bool:
        return guard.predicts_better(learned.logits, searched.logits)

    @staticmethod
    def _answering_with(domain: Domain, trial: Trial) -> Domain:
        return replace(domain, prompt=trial.prompt, statistics=domain.statistics.new_empty(0))


def _after_round(domain: Domain) -> Domain:
    return replace(domain, stage=Settled() if domain.rounds else Provisional(), rounds=domain.rounds + 1)


def _least_cost(domain: Domain) -> int:
    return _GRADIENT_COST if isinstance(domain.stage, Learning) else 1


def _least_gain(trial: Trial, before: Trial) -> float:
    by_image, was_by_image = (each.prompt.exposure or each.prompt.levels for each in (trial, before))
    return _MIN_PER_IMAGE_GAIN if by_image and not was_by_image else _MIN_PART_GAIN


def _next_images(trial: Trial, images: Tensor, budget: int) -> Tensor:
    return images[len(trial.logits) :][: min(budget, chunk_size(images))]
