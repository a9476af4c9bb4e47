"""The guard: it judges a prompt against the plain input, without labels, whichever classes are present."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from plugin_vdp._plus.learning.alignment import Alignment
from plugin_vdp._plus.prompt.transform import Prompt

_LOGIT_DEVIATION = 2.5  # the deviation that logits are standardised to
_ENTROPY_WEIGHT, _SPREAD_WEIGHT = 3.0, 0.7  # beside the logarithm of the distance
_HALF_TRUST = 3  # images, at which the logits have half of those weights
_MARGIN, _MARGIN_ERROR = 0.3, 2.0
_MAX_MARGIN = 1.0
_MAX_UNEVENNESS = 0.33
_MIN_INFORMATION_GAIN = 0.01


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
    trust = len(trial.logits) / (len(trial.logits) + _HALF_TRUST)
    return -distance + trust * (_SPREAD_WEIGHT * spread - _ENTROPY_WEIGHT * unsure)


def _measures(trial: Trial, alignment: Alignment) -> Tensor:
    distance = alignment.distances(trial.statistics) @ alignment.middle
    spread = _centred(trial.logits).var(0, correction=0).mean()
    return torch.stack([(distance + 1e-6).log(), uncertainty(trial.logits).mean(), (spread + 1e-6).log()])


def is_clearly_better(trial: Trial, plain: Trial, alignment: Alignment) -> bool:
    """Whether to leave the plain input. Fewer images must show a larger gain."""
    margin = min(_MARGIN + _MARGIN_ERROR / math.sqrt(len(trial.logits)), _MAX_MARGIN)
    return gain(trial, plain, alignment) > margin


def covers_classes_evenly(logits: Tensor) -> bool:
    """Whether every class is predicted about as often. Only then do the images' statistics say nothing of classes."""
    count, classes = logits.shape
    counts = logits.argmax(1).bincount(minlength=classes)
    same_class = float((counts * (counts - 1)).sum()) / max(count * (count - 1), 1)  # the chance, for two images
    return count >= 3 * classes and classes * same_class - 1 <= min(_MAX_UNEVENNESS, 0.04 * (classes - 1))


def is_more_informative(logits: Tensor, than: Tensor) -> bool:
    return float(information(logits) - information(than)) > _MIN_INFORMATION_GAIN


def information(logits: Tensor) -> Tensor:
    """The entropy of the mean prediction, less the mean entropy. It compares fairly only where the classes are even."""
    probabilities = standardised_softmax(logits)
    return entropy(probabilities.mean(0)) - entropy(probabilities).mean()


def uncertainty(logits: Tensor) -> Tensor:
    """Each image's entropy, from 0 to 1."""
    return entropy(standardised_softmax(logits)) / math.log(max(logits.shape[1], 2))


def entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * (probabilities + 1e-12).log()).sum(-1)


def standardised_softmax(logits: Tensor) -> Tensor:
    """The softmax of standardised logits, so that a model gains nothing by making them all larger.

    With few classes, a row's own variance is most of what it says, so the batch's takes its place.
    """
    centred = _centred(logits)
    own = centred.square().mean(1, keepdim=True)
    variance = own.lerp(own.mean(), min(2 / logits.shape[1], 1))
    return (_LOGIT_DEVIATION * centred * (variance + 1e-12).rsqrt()).softmax(1)


def _centred(logits: Tensor) -> Tensor:
    return logits.float() - logits.float().mean(1, keepdim=True)
