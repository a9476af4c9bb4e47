"""The guard: it compares ways to predict on the stream, without labels. The plain input is one of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from plugin_vdp._plus.backbone import Backbone
from plugin_vdp._plus.prompt import Prompt

_LOGIT_DEVIATION = 2.5  # the deviation that logits are standardised to
_MARGIN = 0.1  # a candidate is out when it trails by this many times log(classes) / sqrt(images)
_MAX_CANDIDATES = 3  # that go on after a round
_MAX_CLASS_RATIO = (
    0.75  # times as many classes are predicted in a one-sided batch, at most; a mixed one gives about 0.95
)
_MIN_TOP_CLASS_SHARE = 0.3  # and its commonest class has at least this share


def entropy(probabilities: Tensor) -> Tensor:
    return -(probabilities * (probabilities + 1e-12).log()).sum(-1)


def standardised_softmax(logits: Tensor) -> Tensor:
    """The softmax of standardised logits, so that a model gains nothing by making them all larger.

    With few classes, a row's own variance is most of what it says, so the batch's takes its place.
    """
    centred = logits.float() - logits.float().mean(1, keepdim=True)
    own = centred.square().mean(1, keepdim=True)
    variance = own.lerp(own.mean(), min(2 / logits.shape[1], 1))
    return (_LOGIT_DEVIATION * centred * (variance + 1e-12).rsqrt()).softmax(1)


def information(logits: Tensor) -> Tensor:
    """The entropy of the mean prediction, less the mean entropy: high when predictions are sure, and varied."""
    probabilities = standardised_softmax(logits)
    return entropy(probabilities.mean(0)) - entropy(probabilities).mean()


def has_few_classes(backbone: Backbone, images: Tensor) -> bool:
    """Whether a few classes fill a batch.

    Batch statistics spread any batch over all the classes. In the first half of the layers alone, they undo most of
    a shift but leave the classes, so fewer are then predicted.
    """
    if not backbone.norms:
        return False
    shallow = _shares(backbone.blended(images, 1, depth=0.5)[0])
    if shallow.max() < _MIN_TOP_CLASS_SHARE:
        return False
    return bool((entropy(shallow) - entropy(_shares(backbone.blended(images, 1)[0]))).exp() < _MAX_CLASS_RATIO)


def _shares(logits: Tensor) -> Tensor:
    return logits.argmax(1).unique(return_counts=True)[1] / len(logits)


@dataclass(frozen=True)
class Candidate:
    """A prompt, and the share of the domain's own statistics in BatchNorm's. The rest are means over `count` images."""

    prompt: Prompt
    share: float
    count: int
    statistics: Tensor
    prediction: Tensor
    entropy: float

    @property
    def score(self) -> float:
        return float(entropy(self.prediction)) - self.entropy

    def joined(self, other: "Candidate") -> "Candidate":
        count = self.count + other.count
        weight = other.count / count
        return replace(
            self,
            count=count,
            statistics=self.statistics.lerp(other.statistics, weight),
            prediction=self.prediction.lerp(other.prediction, weight),
            entropy=self.entropy + weight * (other.entropy - self.entropy),
        )


def try_candidates(
    backbone: Backbone, images: Tensor, prompts_and_shares: Sequence[tuple[Prompt, float]]
) -> list[tuple[Candidate, Tensor]]:
    """Each prompt and share as a candidate that has seen just these images, with its logits."""
    tried = []
    for prompt, share in prompts_and_shares:
        logits, statistics = backbone.blended(prompt(images), share)
        p = standardised_softmax(logits)
        tried.append((Candidate(prompt, share, len(p), statistics, p.mean(0), float(entropy(p).mean())), logits))
    return tried


def survivors(candidates: Sequence[Candidate]) -> tuple[Candidate, ...]:
    """Those that could still win, the leader first. All have seen the same images."""
    leader, *rest = sorted(candidates, key=lambda candidate: -candidate.score)
    margin = _MARGIN * math.log(len(leader.prediction)) / math.sqrt(leader.count)
    return leader, *[other for other in rest if leader.score - other.score < margin][: _MAX_CANDIDATES - 1]
