"""The acceptance test: a candidate must beat a simpler one, image by image, beyond sampling error."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from plugin_vdp._plus.correction import Correction
from plugin_vdp._plus.rounds import Work
from plugin_vdp._plus.scores import Evidence, Scorer

# The usual standard deviation of an image's gain counts as two more images, so that even one can be judged.
# A frame's scores are means over many pixels, and vary less.
_USUAL_STD, _USUAL_STD_OF_FRAMES, _USUAL_IMAGES = 0.15, 0.06, 2
_SEVERAL_CLASSES = 0.5, 6  # half of them, or six, are more than a few
_MIN_COUNTED = 8  # images, which can show that the classes are few


class Condition(NamedTuple):
    """The gains in the three scores, with these weights, must exceed the margin."""

    alignment: float = 0
    confidence: float = 0
    information: float = 0
    margin: float = 0


class Rule(NamedTuple):
    """What one kind of candidate must show."""

    always: Sequence[Condition]
    among_few_classes: Sequence[Condition] = ()  # besides, if it predicts only a few


# A filter also changes the colours and tones that tell classes apart. On a change of stain or style it raises
# alignment by up to 0.1, and can do harm even if confidence rises.
_ALIGNS = Condition(alignment=1, margin=0.15)
# A model that was fine-tuned with frozen BatchNorm aligns with its pretraining, and only its confidence shows the harm.
# Information counts a little, since a shifted model is often confident of one class.
_STAYS_CONFIDENT = Condition(alignment=0.15, confidence=1, information=0.3)
# Hiding how one class looks can gain this much alignment, and a shift may favour the very classes that are present.
_BEYOND_A_CLASS = [Condition(alignment=0.25, confidence=1, margin=0.16)]
# If there are only logits to go by: more contrast makes them larger, whether or not it helps.
_LOGITS_ALONE = Condition(confidence=1, information=1)
_NEVER = Condition(margin=math.inf)

BETTER = Rule([Condition(alignment=0.7, confidence=1)])  # the sum that follows the true error best
# A repair undoes a fault that was measured in the images, so a smaller gain will do.
REPAIR = Rule([Condition(alignment=0.5, information=1, margin=0.03), _STAYS_CONFIDENT])
FILTER = Rule([_ALIGNS, _STAYS_CONFIDENT], _BEYOND_A_CLASS)
WHITENING = Rule([Condition(alignment=1, margin=0.3), _STAYS_CONFIDENT], _BEYOND_A_CLASS)  # it gains 0.2 on a stain
REPLACEMENT = Rule([_ALIGNS, *BETTER.always], _BEYOND_A_CLASS)  # of a filter that has passed, by whitening
# Fitting raises alignment whether or not it helps. It can raise confidence by predicting one class, and among few
# classes it can turn one into another.
FITTED = Rule([_ALIGNS, Condition(alignment=0.05, confidence=1), Condition(alignment=0.05, information=1)], [_NEVER])
# If no simple candidate has passed, there may be no fault: under a harmless shift, fitting gains up to 0.2.
_SHOWS_A_FAULT = Condition(alignment=1, margin=0.22), Condition(alignment=0.1, confidence=1, margin=0.04)
FITTED_ALONE = FITTED._replace(always=[*FITTED.always, *_SHOWS_A_FAULT])


def passes(gains: Tensor, conditions: Sequence[Condition], standard_errors: float, usual_std: float) -> bool:
    """Whether each condition holds for the mean gain, less that many standard errors.

    `gains` (N, 3) are a candidate's scores less its rival's, for each image.
    """
    table = gains.new_tensor(conditions)
    return bool((lower_bound(gains @ table[:, :3].T, standard_errors, usual_std) > table[:, 3]).all())


def lower_bound(gains: Tensor, standard_errors: float, usual_std: float) -> Tensor:
    """Of the mean of the rows."""
    count, mean = len(gains), gains.mean(0)
    squares = (gains - mean).square().sum(0) + _USUAL_IMAGES * usual_std**2
    return mean - standard_errors * torch.sqrt(squares / (count - 1 + _USUAL_IMAGES) / count)


@dataclass(frozen=True)
class Comparison:
    """Of corrections, on the same images. No image passes through the model twice under one correction."""

    scorer: Scorer
    images: Tensor
    piece: int  # the most passes in one piece of work
    guarded: bool  # if not, any gain will do
    _found: dict[Correction, Evidence] = field(default_factory=dict)

    def evidence(self, correction: Correction, count: int | None = None) -> Work[Evidence]:
        """Of the first `count` images."""
        images = self.images[:count]
        while (done := len(self._found.get(correction, ()))) < len(images):
            batch = images[done : done + self.piece]
            yield len(batch)
            evidence = self.scorer.evidence(correction, batch)
            self._found[correction] = self._found[correction] + evidence if done else evidence
        return self._found[correction].first(len(images))

    def passes(
        self,
        candidate: Correction,
        rival: Correction,
        rule: Rule,
        *,
        standard_errors: float = 1,
        count: int | None = None,
    ) -> Work[bool]:
        """On the first `count` images. With negative `standard_errors`, whether it has a chance."""
        own, other = (yield from self.evidence(candidate, count)), (yield from self.evidence(rival, count))
        if not self.guarded:
            rule, standard_errors = BETTER, min(standard_errors, 0)
        conditions, usual_std = [*rule.always], _USUAL_STD if self.scorer.classifies else _USUAL_STD_OF_FRAMES
        if self.scorer.classifies and len(own) >= _MIN_COUNTED and not own.is_varied(*_SEVERAL_CLASSES):
            conditions += rule.among_few_classes
        if self.guarded and not self.scorer.reference.numel():
            conditions.append(_LOGITS_ALONE)
        return passes(self.scorer.scores(own) - self.scorer.scores(other), conditions, standard_errors, usual_std)
