"""One round of learning in a domain: candidates, cheapest first, each judged by the acceptance test."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from plugin_vdp._plus.acceptance import FITTED, REPAIR, Margins, surplus
from plugin_vdp._plus.candidates import STAGES, candidates
from plugin_vdp._plus.correction import Correction
from plugin_vdp._plus.fitting import Fitter, Work
from plugin_vdp._plus.options import Settings
from plugin_vdp._plus.prompt import Prompt
from plugin_vdp._plus.scores import Evidence, Scorer

_FIRST_LOOK = 4  # images, after which a simple candidate that has no chance is dropped
_MIN_DISTANCE = 0.18  # from the source data. A sample of clean images is about this far, so nothing is left to fit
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
            refined = refined and surplus((yield from search.gains(earlier, simple)), REPAIR, 0) > 0
            count = min(self.settings.test_images, len(images) // 2)
            fitter = Fitter(self.scorer, self.settings, images[:-count], self.piece, generator)
            test = Test(self.scorer, images[-count:], self.piece)
            yield (yield from self._fit(fitter, test, simple, earlier if refined else simple))

    def _search(self, test: Test, images: Tensor) -> Work[Correction]:
        """Add the best part of each stage, if it passes."""
        best, tried, dense = Correction(), set(), self.scorer.task != "classification"
        for parts, margins in STAGES:
            rival, most = best, 0.0
            wanted = [
                part for part in parts if not self.settings.without & {*part.split()} and (part, rival) not in tried
            ]
            tried |= {(part, rival) for part in parts}
            for candidate in map(Correction, candidates(wanted, rival.prompt, images, dense=dense)):
                if surplus((yield from test.gains(candidate, rival, _FIRST_LOOK)), margins, -1) > most:
                    if (found := self._surplus((yield from test.gains(candidate, rival)), margins)) > most:
                        best, most = candidate, found
                if LOG:
                    LOG("simple", test, candidate, rival, best is candidate)
        return best

    def _fit(self, fitter: Fitter, test: Test, simple: Correction, start: Correction) -> Work[Correction]:
        """A learned prompt, and then BatchNorm's statistics. Each must beat `simple`, on images held out of fitting."""
        settings, best = self.settings, simple
        evidence = yield from test.evidence(simple)
        if (distance := self.scorer.distance(evidence)) is not None and distance < _MIN_DISTANCE:
            return simple
        errors = 1 if start is simple else 0  # what has passed once need not be beyond doubt again
        if settings.steps:
            varied = self.scorer.are_varied(evidence) or bool(start.tensors)
            learned = Correction((yield from fitter.prompt(start.prompt, varied=varied)))
            if self._surplus((yield from test.gains(learned, simple)), FITTED, errors) > 0:
                best = learned
                if not start.tensors:
                    yield best
            if LOG:
                LOG("learned", test, learned, simple, best is learned)
        varied = self.scorer.are_varied((yield from test.evidence(best)))
        if varied and self.scorer.layers.norms and "statistics" not in settings.without:
            blended = Correction(best.prompt, (yield from fitter.statistics(best.prompt)))
            passes = self._surplus((yield from test.gains(blended, simple)), FITTED, errors) > 0
            if passes and (yield from test.gains(blended, best))[:, 2].mean() > 0:
                best = blended
            if LOG:
                LOG("bn", test, blended, simple, best is blended)
        return best

    def _surplus(self, gains: Tensor, margins: Margins, standard_errors: float = 1) -> float:
        return surplus(gains, margins, standard_errors) + 1e3 * ("guard" in self.settings.without)
