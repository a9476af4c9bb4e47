"""One round of learning in a domain: candidates, cheapest first, each judged by the acceptance test."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from plugin_vdp._plus.acceptance import BETTER, FILTER, FITTED, FITTED_ALONE, REPAIR, Comparison, Rule
from plugin_vdp._plus.candidates import STAGES, candidates
from plugin_vdp._plus.correction import Correction
from plugin_vdp._plus.fitting import Fitter
from plugin_vdp._plus.options import Settings
from plugin_vdp._plus.rounds import Work
from plugin_vdp._plus.scores import Scorer

_MOST_CLASSES = 0.7, 50  # this fraction of them, or this many: then no class sets the images' statistics
_NONE = Correction()


@dataclass(frozen=True)
class Learner:
    scorer: Scorer
    settings: Settings
    piece: int  # the most passes in one piece of work

    def round(self, images: Tensor, earlier: Correction, generator: torch.Generator, *, fit: bool) -> Work[None]:
        """On a domain's latest `images`. Its `earlier` correction is in use until another is yielded."""
        if not fit:
            simple = yield from self._search(images, earlier)
            yield simple
            return
        count = min(self.settings.test_images, len(images) // 2)
        sample, held_out = images[:-count], self._comparison(images[-count:])
        if earlier.simple is None:
            found = yield from self._search(sample, earlier)
            simple = start = yield from self._confirmed(found, held_out)
            yield simple
        else:
            simple, start = Correction(earlier.simple), earlier
        fitter = Fitter(self.scorer, self.settings, sample, self.piece, generator)
        best = yield from self._with_learned_prompt(fitter, held_out, simple, start)
        if not start.tensors:  # those stay until their successors are measured
            yield best
        best = yield from self._with_statistics(fitter, held_out, simple, start, best)
        yield best

    def _comparison(self, images: Tensor) -> Comparison:
        return Comparison(self.scorer, images, self.piece, guarded="guard" not in self.settings.without)

    def _search(self, images: Tensor, earlier: Correction) -> Work[Correction]:
        """Add the best part of each stage, if it passes. On a tie, the earlier part wins."""
        test, best, tried = self._comparison(images[-self.settings.search_images :]), _NONE, set()
        has_a_chance = partial(test.passes, standard_errors=-2, count=self.settings.search_images // 4)
        for parts, rule in STAGES:
            rival, wanted = best, [part for part in parts if part.split()[0] not in self.settings.without]
            if (turn := (parts[0], *(part for part in rival.prompt.parts if part not in parts))) in tried:
                continue  # nothing else has changed since this stage's first turn
            tried.add(turn)
            for candidate in map(Correction, candidates(wanted, rival.prompt, images)):
                if (
                    (yield from has_a_chance(candidate, rival, rule))
                    and (yield from has_a_chance(candidate, best, BETTER))
                    and (yield from test.passes(candidate, rival, rule))
                    and (best is rival or (yield from test.passes(candidate, best, BETTER)))
                ):
                    best = candidate
            if earlier.is_identity:
                yield best
        if earlier.prompt.is_identity or earlier.prompt.parts == best.prompt.parts:
            return best
        # A few images can miss a real gain, so the earlier prompt goes only if they speak against it.
        earlier = Correction(earlier.prompt)
        stays = yield from test.passes(earlier, _NONE, _rule_for(earlier), standard_errors=-1)
        return earlier if stays and (yield from test.passes(earlier, best, BETTER, standard_errors=0)) else best

    def _confirmed(self, simple: Correction, held_out: Comparison) -> Work[Correction]:
        """The best of a dozen candidates may have been lucky, so it must hold up on other images."""
        if simple.is_identity:
            return simple
        count = 2 * self.settings.search_images
        holds = yield from held_out.passes(simple, _NONE, _rule_for(simple), standard_errors=0, count=count)
        return simple if holds else _NONE

    def _with_learned_prompt(
        self, fitter: Fitter, held_out: Comparison, simple: Correction, start: Correction
    ) -> Work[Correction]:
        """For masks and boxes, steps make a model more confident and no better."""
        if not self.settings.steps or not self.scorer.classifies:
            return simple
        varied = (yield from held_out.evidence(simple)).is_varied(*_MOST_CLASSES) or bool(start.tensors)
        learned = Correction((yield from fitter.prompt(start.prompt, varied=varied)), simple=simple.prompt)
        return learned if (yield from _beats(learned, simple, start, held_out)) else simple

    def _with_statistics(
        self, fitter: Fitter, held_out: Comparison, simple: Correction, start: Correction, best: Correction
    ) -> Work[Correction]:
        """They erase what the images share. In frames, classes cannot be counted, so a fault must have been found."""
        if not self.scorer.layers.norms or "statistics" in self.settings.without:
            return best
        if self.scorer.classifies:
            is_safe = (yield from held_out.evidence(best)).is_varied(*_MOST_CLASSES)
        else:
            is_safe = not simple.is_identity
        if not is_safe:
            return best
        blended = Correction(best.prompt, (yield from fitter.statistics(best.prompt)), simple.prompt)
        passes = yield from _beats(blended, simple, start, held_out)
        return blended if passes and (yield from held_out.passes(blended, best, BETTER, standard_errors=0)) else best


def _rule_for(simple: Correction) -> Rule:
    return REPAIR if simple.prompt.filter is None and simple.prompt.theta is None else FILTER


def _beats(fitted: Correction, simple: Correction, start: Correction, held_out: Comparison) -> Work[bool]:
    """If it refines a `start` that has passed before, it need not be beyond sampling error again."""
    rule = FITTED_ALONE if simple.is_identity else FITTED
    return held_out.passes(fitted, simple, rule, standard_errors=1 if start is simple else 0)
