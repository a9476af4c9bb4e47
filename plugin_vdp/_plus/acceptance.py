"""The acceptance test: a candidate must beat a simpler one, image by image, beyond sampling error."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The usual standard deviation of an image's gain counts as two more images, so that even one can be judged.
# A frame's scores are means over many pixels, and vary less.
USUAL_STD = {"classification": 0.15, "segmentation": 0.06, "detection": 0.06}
_USUAL_IMAGES = 2


class Condition(NamedTuple):
    """The gains in the three scores, with these weights, must exceed the margin."""

    alignment: float = 0
    confidence: float = 0
    information: float = 0
    margin: float = 0


# A filter also changes the colours and tones that tell classes apart. On a change of stain or style it raises
# alignment by up to 0.1, and does harm even if confidence rises.
_ALIGNS = Condition(alignment=1, margin=0.15)
# A model that was fine-tuned with frozen BatchNorm aligns with its pretraining, and only its confidence shows the harm.
# Information counts a little, since a shifted model is often confident of one class.
_STAYS_CONFIDENT = Condition(alignment=0.15, confidence=1, information=0.3)

# A repair undoes a fault that was measured in the images, so a smaller gain will do.
REPAIR = (Condition(alignment=0.7, confidence=1, margin=0.06), _STAYS_CONFIDENT)
FILTER = (_ALIGNS, _STAYS_CONFIDENT)
# Fitting raises alignment whether or not it helps, and can raise confidence by predicting one class.
FITTED = (_ALIGNS, Condition(alignment=0.05, confidence=1), Condition(alignment=0.05, information=1))
# Besides those, if there are only logits to go by: more contrast makes them larger, whether or not it helps.
LOGITS_ALONE = (Condition(confidence=1, information=1),)
BETTER = (Condition(alignment=0.7, confidence=1),)  # of two that have passed
REPLACEMENT = (_ALIGNS, *BETTER)  # of a filter that has passed, by a less simple one


def passes(gains: Tensor, conditions: Sequence[Condition], standard_errors: float, usual_std: float) -> bool:
    """Whether each condition holds for the mean gain, less that many standard errors.

    `gains` (N, 3) are a candidate's scores less its rival's, for each image.
    """
    table = gains.new_tensor(conditions)
    weighted, count = gains @ table[:, :3].T, len(gains)
    squares = (weighted - weighted.mean(0)).square().sum(0) + _USUAL_IMAGES * usual_std**2
    standard_error = torch.sqrt(squares / (count - 1 + _USUAL_IMAGES) / count)
    return bool((weighted.mean(0) - standard_errors * standard_error > table[:, 3]).all())
