"""The acceptance test: a candidate must beat a simpler one, image by image, beyond sampling error."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_USUAL_STD, _USUAL_IMAGES = 0.15, 2  # of an image's gain. It counts as this many images, so that a few can be judged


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
_STAYS_CONFIDENT = Condition(alignment=0.15, confidence=1)

REPAIR = (Condition(alignment=0.7, confidence=1, margin=0.06),)  # of a fault that was measured in the images
FILTER = (_ALIGNS, _STAYS_CONFIDENT)
# Fitting raises alignment whether or not it helps, and can raise confidence by predicting one class.
FITTED = (_ALIGNS, Condition(alignment=0.05, confidence=1), Condition(alignment=0.05, information=1))
BETTER = (Condition(alignment=0.7, confidence=1),)  # of two that have passed


def passes(gains: Tensor, conditions: Sequence[Condition], standard_errors: float = 1) -> bool:
    """Whether each condition holds for the mean gain, less that many standard errors.

    `gains` (N, 3) are a candidate's scores less its rival's, for each image.
    """
    table = gains.new_tensor(conditions)
    weighted, count = gains @ table[:, :3].T, len(gains)
    squares = (weighted - weighted.mean(0)).square().sum(0) + _USUAL_IMAGES * _USUAL_STD**2
    standard_error = torch.sqrt(squares / (count - 1 + _USUAL_IMAGES) / count)
    return bool((weighted.mean(0) - standard_errors * standard_error > table[:, 3]).all())
