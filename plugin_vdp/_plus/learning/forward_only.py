"""Learning from the logits alone, for a model that has no gradients and whose layers cannot be seen.

The stages are the same. Prompts are judged by `differences`, and a step follows finite differences of those. Some
models' logits hardly show a shift, so clean images, if given, tell whether a prompt brings the look nearer to theirs.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from plugin_vdp._plus.answers import centred_logits, uncertainty
from plugin_vdp._plus.backbone import chunk_size
from plugin_vdp._plus.learning import guard
from plugin_vdp._plus.learning.descent import Descent
from plugin_vdp._plus.learning.guard import Trial, lower_bound
from plugin_vdp._plus.learning.learner import Learner, Progress
from plugin_vdp._plus.learning.look import look_gain, look_of
from plugin_vdp._plus.learning.stages import Domain
from plugin_vdp._plus.prompt.transform import Adjustment, split

_CERTAINTY_WEIGHT, _SPREAD_WEIGHT, _SIZE_WEIGHT = 8.0, 2.0, 2.0
_MARGIN, _MARGIN_ERRORS = 0.1, 1.5  # the gain that leaves the plain input, beyond that many standard errors
_MAX_CERTAINTY_LOSS = 0.005  # a prompt that scatters one class spreads the logits too, but leaves the model less sure
_MIN_SPREAD = 0.85  # of the spread before; with less, a prompt may be surer only by calling everything one class
_MIN_LOOK_GAIN, _MIN_LOOK_IMAGES = 0.2, 8  # on clean images, of one class or of many, no part gained over 0.07
_MAX_LOSS_FOR_A_LOOK = 0.015  # in certainty: about one standard error
_MIN_CERTAINTY_GAIN, _LARGE_GAIN = 0.015, 1.0  # a learned prompt needs one of the two
_PROBE = 0.7  # the length of a finite difference, in the units of `directions`. Shorter ones drown in int8's rounding
_STEP_SCALE = 3.0  # a step's length for each unit of `lr`
_RECENT_LOGITS = 64  # rows, which give the mean that a few new ones are spread about

_FINE = torch.tensor([0.0, 1, 1, 1])
# The noise of finite differences grows with the number of directions, so only these ten are searched.
_DIRECTIONS = (
    ("contrast", [0.7]),
    ("bands", [0, 0, 0.5, 1, 0.5, 0]),
    ("bands", [0, 0, 0, 0, 1, 0.5]),
    ("bands", [0, 0, 0, 0, 0, 2]),
    ("saturation", [1]),
    ("colour bands", [0, 0, 0, 0.7, 1.4, 2]),
    ("grid", (_FINE - _FINE[:, None]).flatten().tolist()),  # across against down, as for motion blur
    ("grid", (_FINE * _FINE[:, None]).flatten().tolist()),  # diagonal
    ("offset", [1]),
    ("frame", [0.5]),
)


def directions(theta: Tensor) -> Tensor:
    """A row like `theta` for each direction. Each changes an image by about as much."""
    rows = theta.new_zeros(len(_DIRECTIONS), len(theta))
    for row, (name, values) in zip(rows, _DIRECTIONS, strict=True):
        split(row)[name].copy_(theta.new_tensor(values))
    return rows


def differences(logits: Tensor, over: Tensor, means: tuple[Tensor, Tensor]) -> Tensor:
    """For each image, how much better its `logits` are than those `over`. No term asks that the classes be even.

    Better logits are surer, larger, and further from the mean of their kind, which `means` has for each of the two.
    A shifted image excites a model's features less, and all such images alike.
    """
    pair = torch.stack([centred_logits(logits), centred_logits(over)])
    spread, size = (pair - torch.stack(means)[:, None]).square().mean(2), pair.square().mean(2)
    unsure = uncertainty(torch.cat([logits, over])).view(2, -1)
    scores = (
        _SPREAD_WEIGHT * spread / (spread.mean() + 1e-12)
        + _SIZE_WEIGHT * size / (size.mean() + 1e-12)
        - _CERTAINTY_WEIGHT * unsure
    )
    return scores[0] - scores[1]


def least_gain(logits: Tensor, over: Tensor, errors: float) -> float:
    """The mean of `differences`, less that many standard errors; or that of the certainty alone, if it is more.

    In some models, a repair makes the logits surer but no larger. That counts, unless it makes them more alike.
    """
    centred, before = centred_logits(logits), centred_logits(over)
    gain = lower_bound(differences(logits, over, (centred.mean(0), before.mean(0))), errors)
    if _has_collapsed(logits, over):
        return gain
    return max(gain, lower_bound(_CERTAINTY_WEIGHT * (uncertainty(over) - uncertainty(logits)), errors))


def _has_collapsed(logits: Tensor, over: Tensor) -> bool:
    spread, before = (centred_logits(each).var(0, correction=0).mean() for each in (logits, over))
    return bool(spread < _MIN_SPREAD * before)


@dataclass(frozen=True)
class ForwardLearner(Learner):
    """Of its `Descent`, `pending` has a row of slopes for each image, and `statistics` has the latest logits."""

    def _measured(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self.backbone.measure(images, self.reference)[0], look_of(images)

    def _nearer_to_clean(self, trial: Trial, over: Trial) -> float:
        return look_gain(trial, over, self.reference) or 0

    def _gain(self, trial: Trial, over: Trial) -> float:
        return least_gain(trial.logits, over.logits, errors=0.5) + self._nearer_to_clean(trial, over)

    def _is_clearly_better(self, trial: Trial, plain: Trial) -> bool:
        """The logits say so; or it looks far more like the clean images, and the logits are not clearly worse."""
        surer = guard.certainty_gain(trial.logits, plain.logits)
        if surer > -_MAX_CERTAINTY_LOSS and least_gain(trial.logits, plain.logits, _MARGIN_ERRORS) > _MARGIN:
            return True
        is_worse = surer < -_MAX_LOSS_FOR_A_LOOK or _has_collapsed(trial.logits, plain.logits)
        enough = len(trial.logits) >= _MIN_LOOK_IMAGES
        return enough and not is_worse and self._nearer_to_clean(trial, plain) > _MIN_LOOK_GAIN

    def _has_learned(self, learned: Trial, searched: Trial) -> bool:
        """More contrast makes logits larger whether or not it helps, so a small gain must also be one in certainty."""
        surer = guard.certainty_gain(learned.logits, searched.logits) > _MIN_CERTAINTY_GAIN
        return least_gain(learned.logits, searched.logits, errors=1) > (0 if surer else _LARGE_GAIN)

    def _learn(self, domain: Domain, descent: Descent, budget: int) -> Progress:
        """Each image is shown under the prompt moved both ways along a random direction of its own."""
        sample, size = domain.members.images, self.preset.probes
        count = min(size - len(descent.pending), budget // 2, chunk_size(sample))
        repaired = descent.start.repair(sample[torch.randperm(len(sample), generator=self.generator)[:count]])
        axes = directions(descent.theta) * self._free(descent.theta)
        signs = (2.0 * torch.randint(2, (len(repaired), len(axes)), generator=self.generator) - 1).to(axes)
        moves = _PROBE / math.sqrt(len(axes)) * signs @ axes
        both = torch.cat([repaired, repaired])
        prompted = Adjustment.of(both, descent.theta + torch.cat([moves, -moves]), descent.start.mean)(both)
        logits = self.backbone.measure(prompted, self.reference)[0].float()
        recent = torch.cat([descent.statistics, centred_logits(logits)])[-max(_RECENT_LOGITS, len(logits)) :]
        slopes = differences(logits[: len(signs)], logits[len(signs) :], (recent.mean(0),) * 2)[:, None] * signs
        descent = replace(descent, statistics=recent, pending=torch.cat([descent.pending, slopes]))
        if len(descent.pending) >= size:
            direction = descent.pending.mean(0) / (descent.pending.square().mean().sqrt() + 1e-12)
            descent = descent.moved(_STEP_SCALE * self.preset.lr * direction @ axes, self.options.steps)
        return replace(domain, stage=self._learning_or_next(descent, sample)), len(both)
