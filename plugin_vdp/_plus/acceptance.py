"""The acceptance test: a candidate must beat a simpler one, image by image, beyond sampling error."""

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


class Condition(NamedTuple):
    """The gains in the three scores, with these weights, must exceed the margin."""

    alignment: float = 0
    confidence: float = 0
    information: float = 0
    margin: float = 0


# A filter also changes the colours and tones that tell classes apart. On a change of stain or style it raises
# alignment by up to 0.1, and can do harm even if confidence rises.
_ALIGNS = Condition(alignment=1, margin=0.15)
# A model that was fine-tuned with frozen BatchNorm aligns with its pretraining, and only its confidence shows the harm.
# Information counts a little, since a shifted model is often confident of one class.
_STAYS_CONFIDENT = Condition(alignment=0.15, confidence=1, information=0.3)
# If there are only logits to go by: more contrast makes them larger, whether or not it helps.
_LOGITS_ALONE = Condition(confidence=1, information=1)

BETTER = (Condition(alignment=0.7, confidence=1),)  # the sum that follows the true error best
REPAIR = (BETTER[0]._replace(margin=0.06), _STAYS_CONFIDENT)  # of a fault that the images show, so less will do
FILTER = (_ALIGNS, _STAYS_CONFIDENT)
REPLACEMENT = (_ALIGNS, *BETTER)  # of a filter that has passed, by a less simple one
# Fitting raises alignment whether or not it helps, and can raise confidence by predicting one class.
FITTED = (_ALIGNS, Condition(alignment=0.05, confidence=1), Condition(alignment=0.05, information=1))


def passes(gains: Tensor, conditions: Sequence[Condition], standard_errors: float, usual_std: float) -> bool:
    """Whether each condition holds for the mean gain, less that many standard errors.

    `gains` (N, 3) are a candidate's scores less its rival's, for each image.
    """
    table = gains.new_tensor(conditions)
    weighted, count = gains @ table[:, :3].T, len(gains)
    squares = (weighted - weighted.mean(0)).square().sum(0) + _USUAL_IMAGES * usual_std**2
    standard_error = torch.sqrt(squares / (count - 1 + _USUAL_IMAGES) / count)
    return bool((weighted.mean(0) - standard_errors * standard_error > table[:, 3]).all())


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
        conditions: Sequence[Condition],
        *,
        standard_errors: float = 1,
        count: int | None = None,
    ) -> Work[bool]:
        """On the first `count` images. With negative `standard_errors`, whether it has a chance."""
        own, other = (yield from self.evidence(candidate, count)), (yield from self.evidence(rival, count))
        if not self.guarded:
            conditions, standard_errors = BETTER, min(standard_errors, 0)
        elif not self.scorer.reference.numel():
            conditions = (*conditions, _LOGITS_ALONE)
        usual_std = _USUAL_STD if self.scorer.task == "classification" else _USUAL_STD_OF_FRAMES
        return passes(self.scorer.scores(own) - self.scorer.scores(other), conditions, standard_errors, usual_std)
