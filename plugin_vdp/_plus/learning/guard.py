"""The guard: it judges a prompt against the plain input, without labels, whichever classes are present."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from plugin_vdp._plus.answers import centred_logits, entropy, standardised_softmax, uncertainty
from plugin_vdp._plus.learning.alignment import Alignment
from plugin_vdp._plus.learning.classes import are_varied, can_be_counted, covers_classes_evenly
from plugin_vdp._plus.prompt.transform import Prompt

_UNCERTAINTY_WEIGHT, _SPREAD_WEIGHT = 8.0, 0.8  # beside the logarithm of the distance
_HALF_TRUST = 3  # images, at which the logits have half of those weights
_MARGIN, _MARGIN_ERROR = 0.6, 0.25  # the gain that leaves the plain input; the second falls with the root of the images
_MIN_DISTANCE_FALL = 0.2  # where few classes are predicted. One clean class is itself about this far from the source
_SMALL_REMAINDER = 0.45  # a smaller fall will do, if it leaves this share of the distance
_LARGE_CERTAINTY_GAIN = 0.1  # and makes the model this much surer
_MIN_VARIED = 12  # images, that can show more than a few classes
_MIN_CERTAINTY_GAIN = 0.03  # of a learned prompt, since the steps lower the distance whether or not they help
_MIN_INFORMATION_GAIN = 0.015
_CLEAR_INFORMATION_GAIN = 0.08  # on even classes, this much needs no margin
_MAX_PROMPTED_LOSS = 0.02  # in information: behind a prompt, statistics help on average, and this is within the noise
_MIN_PLAIN_GAIN = 0.05  # in information, from statistics where no prompt was needed: the images may be clean
_MIN_MANY_CLASS_GAIN = 0.15  # the same, among hundreds of classes
_MAX_CERTAINTY_LOSS = 0.055  # statistics that erase a subject leave the model less sure than this
_USUAL_DEVIATION, _USUAL_WEIGHT = 1.0, 2  # of an image's gain: it stands in, as that many images, while there are few


@dataclass(frozen=True)
class Trial:
    """A prompt, and what the model made of the first images of a set under it."""

    prompt: Prompt
    statistics: Tensor
    logits: Tensor  # a row for each image so far

    @classmethod
    def of(cls, prompt: Prompt) -> "Trial":
        return cls(prompt, prompt.theta.new_empty(0), prompt.theta.new_empty(0))


def gain(trial: Trial, over: Trial, alignment: Alignment) -> float:
    """How much better `trial` did than `over`, on the same images. No term asks that the classes be even.

    A better prompt brings the middle layers nearer to the source data's, makes the model surer, and lets it tell the
    images apart.
    """
    distance, unsure, spread = (_measures(trial, alignment) - _measures(over, alignment)).tolist()
    trust = 1 / (1 + (_HALF_TRUST / len(trial.logits)) ** 2)
    return -distance + trust * (_SPREAD_WEIGHT * spread - _UNCERTAINTY_WEIGHT * unsure)


def _distance(trial: Trial, alignment: Alignment) -> Tensor:
    return alignment.distances(trial.statistics) @ alignment.middle


def _measures(trial: Trial, alignment: Alignment) -> Tensor:
    distance = _distance(trial, alignment)
    spread = centred_logits(trial.logits).var(0, correction=0).mean()
    return torch.stack([(distance + 1e-6).log(), uncertainty(trial.logits).mean(), (spread + 1e-6).log()])


def is_clearly_better(trial: Trial, plain: Trial, alignment: Alignment) -> bool:
    """Whether to leave the plain input. Fewer images must show a larger gain."""
    total = gain(trial, plain, alignment)
    even = covers_classes_evenly(trial.logits) and covers_classes_evenly(plain.logits)
    if even and information_gain(trial.logits, plain.logits) > _CLEAR_INFORMATION_GAIN:
        return total > 0
    varied = are_varied(trial.logits.argmax(1), trial.logits.shape[1], least=_MIN_VARIED)
    if not varied and not _is_beyond_a_class(trial, plain, alignment):
        return False
    return total > _MARGIN + _MARGIN_ERROR / math.sqrt(len(trial.logits))


def _is_beyond_a_class(trial: Trial, plain: Trial, alignment: Alignment) -> bool:
    """Whether the distance falls by more than it could from hiding the few classes that are present."""
    before, after = _distance(plain, alignment), _distance(trial, alignment)
    far_surer = certainty_gain(trial.logits, plain.logits) > _LARGE_CERTAINTY_GAIN
    return bool(before - after > _MIN_DISTANCE_FALL or (far_surer and after < _SMALL_REMAINDER * before))


def predicts_better(logits: Tensor, than: Tensor) -> bool:
    """What a learned prompt must show in the logits alone: surer answers, or more informative ones on even classes."""
    if covers_classes_evenly(logits) or covers_classes_evenly(than):
        return information_gain(logits, than) > _MIN_INFORMATION_GAIN
    return certainty_gain(logits, than) > _MIN_CERTAINTY_GAIN


def statistics_help(blended: Trial, before: Tensor) -> bool:
    """Whether the images' own statistics improve on the logits `before`. It is fair only if the classes are varied."""
    gained = information_gain(blended.logits, before)
    if can_be_counted(before):
        return gained > (-_MAX_PROMPTED_LOSS if blended.prompt.changes_images else _MIN_PLAIN_GAIN)
    return gained > _MIN_MANY_CLASS_GAIN and certainty_gain(blended.logits, before) > -_MAX_CERTAINTY_LOSS


def certainty_gain(logits: Tensor, over: Tensor) -> float:
    return float(uncertainty(over).mean() - uncertainty(logits).mean())


def information_gain(logits: Tensor, over: Tensor) -> float:
    return float(information(logits) - information(over))


def information(logits: Tensor) -> Tensor:
    """The entropy of the mean prediction, less the mean entropy. It compares fairly only where the classes are even."""
    probabilities = standardised_softmax(logits)
    return entropy(probabilities.mean(0)) - entropy(probabilities).mean()


def lower_bound(gains: Tensor, errors: float, usual_deviation: float = _USUAL_DEVIATION) -> float:
    """Their mean, less that many standard errors."""
    squares = float((gains - gains.mean()).square().sum()) + _USUAL_WEIGHT * usual_deviation**2
    return float(gains.mean()) - errors * math.sqrt(squares / (len(gains) - 1 + _USUAL_WEIGHT) / len(gains))
