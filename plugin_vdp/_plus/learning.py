"""One round of learning in a domain: candidates, cheapest first, each judged by the acceptance test."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from plugin_vdp._plus.acceptance import BETTER, FITTED, Condition, passes
from plugin_vdp._plus.candidates import STAGES, candidates
from plugin_vdp._plus.correction import Correction
from plugin_vdp._plus.fitting import Fitter, Work
from plugin_vdp._plus.options import Settings
from plugin_vdp._plus.prompt import Prompt
from plugin_vdp._plus.scores import Evidence, Scorer

_FIRST_LOOK = 4  # images, after which a simple candidate that has no chance is dropped
LOG = None


@dataclass
class Test:
    """Compares corrections on the same images. No correction passes through the model twice."""

    scorer: Scorer
    images: Tensor
    piece: int  # the most passes in one piece of work
    found: dict[Correction, Evidence] = field(default_factory=dict)

    def evidence(self, correction: Correction, count: int | None = None) -> Work[Evidence]:
        """Of the first `count` images."""
        images = self.images[:count]
        while (done := len(self.found.get(correction, ()))) < len(images):
            batch = images[done : done + self.piece]
            yield len(batch)
            evidence = self.scorer.evidence(correction, batch)
            self.found[correction] = self.found[correction] + evidence if done else evidence
        return self.found[correction].first(len(images))

    def gains(self, candidate: Correction, rival: Correction, count: int | None = None) -> Work[Tensor]:
        own, other = (yield from self.evidence(candidate, count)), (yield from self.evidence(rival, count))
        return self.scorer.scores(own) - self.scorer.scores(other)

    def passes(
        self, candidate: Correction, rival: Correction, conditions: Sequence[Condition], standard_errors: float = 1
    ) -> Work[bool]:
        return passes((yield from self.gains(candidate, rival)), conditions, standard_errors)


@dataclass(frozen=True)
class Learner:
    scorer: Scorer
    settings: Settings
    piece: int

    def round(self, images: Tensor, earlier: Correction, generator: torch.Generator, *, fit: bool) -> Work[None]:
        """On a domain's latest `images`. Its `earlier` correction is in use meanwhile."""
        search = Test(self.scorer, images[-self.settings.search_images :], self.piece)
        simple = yield from self._search(search, images)
        if not fit or earlier.is_identity:
            yield simple
        if fit:
            # What was fitted before is refined, unless the search has now found something better.
            refined = earlier.prompt.theta is not None or bool(earlier.tensors)
            refined = refined and (yield from search.passes(earlier, simple, BETTER, 0))
            count = min(self.settings.test_images, len(images) // 2)
            fitter = Fitter(self.scorer, self.settings, images[:-count], self.piece, generator)
            test = Test(self.scorer, images[-count:], self.piece)
            yield (yield from self._fit(fitter, test, simple, earlier if refined else simple))

    def _search(self, test: Test, images: Tensor) -> Work[Correction]:
        """Add the best part of each stage, if it passes. On a tie, the earlier part wins."""
        best, tried, without = Correction(), set(), self.settings.without
        for parts, conditions in STAGES:
            rival = best
            wanted = [part for part in parts if not without & {*part.split()} and (part, rival) not in tried]
            tried |= {(part, rival) for part in parts}
            for candidate in map(Correction, candidates(wanted, rival.prompt, images)):
                has_a_chance = passes((yield from test.gains(candidate, best, _FIRST_LOOK)), BETTER, -1)
                has_a_chance = has_a_chance and passes(
                    (yield from test.gains(candidate, rival, _FIRST_LOOK)), conditions, -1
                )
                if has_a_chance and (yield from self._accepts(test, candidate, rival, conditions)):
                    if best is rival or (yield from test.passes(candidate, best, BETTER)):
                        best = candidate
                if LOG:
                    LOG("simple", test, candidate, rival, best is candidate)
        return best

    def _fit(self, fitter: Fitter, test: Test, simple: Correction, start: Correction) -> Work[Correction]:
        """A learned prompt, and then BatchNorm's statistics. Each must beat `simple`, on images held out of fitting."""
        settings, best = self.settings, simple
        errors = 1 if start is simple else 0  # what has passed once need not be beyond doubt again
        if settings.steps:
            varied = self.scorer.are_varied((yield from test.evidence(simple))) or bool(start.tensors)
            learned = Correction((yield from fitter.prompt(start.prompt, varied=varied)))
            if (yield from self._accepts(test, learned, simple, FITTED, errors)):
                best = learned
                if not start.tensors:
                    yield best
            if LOG:
                LOG("learned", test, learned, simple, best is learned)
        varied = self.scorer.are_varied((yield from test.evidence(best)))
        if varied and self.scorer.layers.norms and "statistics" not in settings.without:
            blended = Correction(best.prompt, (yield from fitter.statistics(best.prompt)))
            if (yield from self._accepts(test, blended, simple, FITTED, errors)):
                best = blended if (yield from test.passes(blended, best, BETTER, 0)) else best
            if LOG:
                LOG("bn", test, blended, simple, best is blended)
        return best

    def _accepts(
        self, test: Test, candidate: Correction, rival: Correction, conditions: Sequence[Condition], errors: float = 1
    ) -> Work[bool]:
        """Without the acceptance test, any gain will do."""
        unguarded = "guard" in self.settings.without
        return test.passes(candidate, rival, *((BETTER, 0) if unguarded else (conditions, errors)))
