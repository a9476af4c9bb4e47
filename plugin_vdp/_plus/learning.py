"""One round of learning in a domain: candidates, cheapest first, each judged by the acceptance test."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from plugin_vdp._plus.acceptance import BETTER, FILTER, FITTED, LOGITS_ALONE, REPAIR, USUAL_STD, Condition, passes
from plugin_vdp._plus.candidates import STAGES, candidates
from plugin_vdp._plus.correction import Correction
from plugin_vdp._plus.fitting import Fitter, Work
from plugin_vdp._plus.options import Settings
from plugin_vdp._plus.scores import Evidence, Scorer

_SOME_CLASSES, _MOST_CLASSES = 0.5, 0.7  # fractions of the classes, that a learned prompt and statistics need
LOG = None


@dataclass
class Test:
    """Compares corrections on the same images. No image passes through the model twice under one correction."""

    scorer: Scorer
    images: Tensor
    piece: int  # the most passes in one piece of work
    first_look: int  # images, after which a simple candidate that has no chance is dropped
    guarded: bool  # if not, any gain will do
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

    def passes(
        self,
        candidate: Correction,
        rival: Correction,
        conditions: Sequence[Condition],
        standard_errors: float = 1,
        count: int | None = None,
    ) -> Work[bool]:
        own, other = (yield from self.evidence(candidate, count)), (yield from self.evidence(rival, count))
        if not self.guarded:
            conditions, standard_errors = BETTER, min(standard_errors, 0)
        elif not self.scorer.reference.numel():
            conditions = (*conditions, *LOGITS_ALONE)
        gains = self.scorer.scores(own) - self.scorer.scores(other)
        return passes(gains, conditions, standard_errors, USUAL_STD[self.scorer.task])

    def may_pass(self, candidate: Correction, rival: Correction, conditions: Sequence[Condition]) -> Work[bool]:
        """Whether the upper confidence bound passes, on the first few images."""
        return self.passes(candidate, rival, conditions, -2, self.first_look)


@dataclass(frozen=True)
class Learner:
    scorer: Scorer
    settings: Settings
    piece: int

    def round(self, images: Tensor, earlier: Correction, generator: torch.Generator, *, fit: bool) -> Work[None]:
        """On a domain's latest `images`. Its `earlier` correction is in use until another is yielded."""
        if not fit:
            yield (yield from self._search(images, earlier))
            return
        count = min(self.settings.test_images, len(images) // 2)
        sample, test = images[:-count], self._test(images[-count:])
        if earlier.simple is not None:
            simple, start = Correction(earlier.simple), earlier
        else:
            found, plain = (yield from self._search(sample, earlier)), Correction()
            # The best of a dozen candidates may have been lucky, so it must hold up on other images.
            count = 2 * self.settings.search_images
            holds = not found.is_identity and (yield from test.passes(found, plain, conditions_of(found), 0, count))
            yield (simple := found if holds else plain)
            start = simple
        yield (
            yield from self._fit(Fitter(self.scorer, self.settings, sample, self.piece, generator), test, simple, start)
        )

    def _test(self, images: Tensor) -> Test:
        first_look, guarded = self.settings.search_images // 4, "guard" not in self.settings.without
        return Test(self.scorer, images, self.piece, first_look, guarded)

    def _search(self, images: Tensor, earlier: Correction) -> Work[Correction]:
        """Add the best part of each stage, if it passes. On a tie, the earlier part wins."""
        test = self._test(images[-self.settings.search_images :])
        best = plain = Correction()
        tried = set()
        for parts, conditions in STAGES:
            rival, wanted = best, [part for part in parts if part.split()[0] not in self.settings.without]
            if (setting := (parts[0], *(part for part in rival.prompt.parts if part not in parts))) in tried:
                continue
            tried.add(setting)
            for candidate in map(Correction, candidates(wanted, rival.prompt, images)):
                if (
                    (yield from test.may_pass(candidate, rival, conditions))
                    and (yield from test.may_pass(candidate, best, BETTER))
                    and (yield from test.passes(candidate, rival, conditions))
                    and (best is rival or (yield from test.passes(candidate, best, BETTER)))
                ):
                    best = candidate
                if LOG:
                    LOG("simple", test, candidate, rival, best is candidate)
            if earlier.is_identity:
                yield best
        if earlier.prompt.is_identity or earlier.prompt.parts == best.prompt.parts:
            return best
        # A few images can miss a real gain, so the earlier prompt goes only if they speak against it.
        earlier = Correction(earlier.prompt)
        stays = yield from test.passes(earlier, plain, conditions_of(earlier), -1)
        return earlier if stays and (yield from test.passes(earlier, best, BETTER, 0)) else best

    def _fit(self, fitter: Fitter, test: Test, simple: Correction, start: Correction) -> Work[Correction]:
        """A learned prompt, and then BatchNorm's statistics. Each must beat `simple`, on images held out of fitting."""
        best, dense = simple, self.scorer.task != "classification"
        errors = 1 if start is simple else 0  # what has passed once need not be beyond doubt again
        if self.settings.steps and not dense:
            varied = self.scorer.are_varied((yield from test.evidence(simple)), _MOST_CLASSES) or bool(start.tensors)
            learned = Correction((yield from fitter.prompt(start.prompt, varied=varied)), simple=simple.prompt)
            # Among few classes it may just have turned one into another, unless a fault was found without it.
            is_credible = not simple.is_identity or self.scorer.are_varied(
                (yield from test.evidence(learned)), _SOME_CLASSES
            )
            if is_credible and (yield from test.passes(learned, simple, FITTED, errors)):
                best = learned
                if not start.tensors:
                    yield best
            if LOG:
                LOG("learned", test, learned, simple, best is learned)
        if not self.scorer.layers.norms or "statistics" in self.settings.without:
            return best
        # Statistics erase what the images share. In frames, classes cannot be counted, so a fault must have been found.
        if not simple.is_identity if dense else self.scorer.are_varied((yield from test.evidence(best)), _MOST_CLASSES):
            blended = Correction(best.prompt, (yield from fitter.statistics(best.prompt)), simple.prompt)
            if (yield from test.passes(blended, simple, FITTED, errors)):
                best = blended if (yield from test.passes(blended, best, BETTER, 0)) else best
            if LOG:
                LOG("bn", test, blended, simple, best is blended)
        return best


def conditions_of(simple: Correction) -> Sequence[Condition]:
    return REPAIR if simple.prompt.filter is None and simple.prompt.theta is None else FILTER
