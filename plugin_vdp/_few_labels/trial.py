"""Cross-validation of what may stand in front of the model, and the choice among those."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from plugin_vdp._few_labels.head import Head, likelihood

_FOLDS = 8
_STANDARD_ERRORS = 1.5  # by which a front must win. Of several that change nothing, one often reaches 1
# Nats for each frame. A frame that is held out may be its class's only one, so a useful correction can lose a little.
_MAX_LOSS_OF_LIKELIHOOD = 0.25


@dataclass(frozen=True)
class Trial:
    """Of one candidate. Each tensor has a value for each labelled frame, from a fit that did not have its label."""

    errors: Tensor  # from 0 to 1
    losses: Tensor  # that it is chosen by: a classifier's Brier score, or else the errors
    log_likelihoods: Tensor


def folds(count: int) -> list[Tensor]:
    """A mask of the frames that are held out, for each fold."""
    numbers = torch.arange(count, device="cpu") % _FOLDS
    return [numbers == fold for fold in range(min(count, _FOLDS))]


def cross_validated(products: Tensor, logits: Tensor, labels: Tensor, strength: float) -> Tensor:
    """Each frame's logits under a head that was fitted to other frames. With no `strength`, it only scales them."""
    found = torch.empty_like(logits)
    for held in folds(len(labels)):
        head = Head.fit(products[~held][:, ~held], logits[~held], labels[~held], strength)
        found[held] = head(products[held][:, ~held], logits[held])
    return found


def trial_of(logits: Tensor, labels: Tensor, errors: Tensor) -> Trial:
    p, targets = logits.softmax(1), F.one_hot(labels, logits.shape[1])
    return Trial(errors, (p - targets).square().sum(1), likelihood((p * targets).sum(1), p.shape[1]).log())


def choose(trials: Sequence[Trial], rows: Tensor) -> int:
    """The index of the best, on the frames of the mask `rows`. The first is the model alone; the second has no front.

    A candidate is ruled out if it explains the labels much worse than the model alone, as it does random ones.
    """
    floor = trials[0].log_likelihoods[rows].mean() - _MAX_LOSS_OF_LIKELIHOOD
    plausible = [index for index, each in enumerate(trials) if each.log_likelihoods[rows].mean() >= floor]
    plain = 1 if 1 in plausible else 0
    bounds = {index: _lower_bound((trials[plain].losses - trials[index].losses)[rows]) for index in plausible}
    return max([plain, *(index for index in plausible if index > 1 and bounds[index] > 0)], key=bounds.__getitem__)


def _lower_bound(gains: Tensor) -> float:
    """The same small gain on a few frames proves little, so the margin grows as Student's t does."""
    if (count := len(gains)) < 3:
        return 0
    return float(gains.mean() - _STANDARD_ERRORS * (1 + 2 / (count - 2)) * gains.std() / count**0.5)


def errors_of_choice(trials: Sequence[Trial]) -> Tensor:
    """Each frame's error under the candidate that the other folds choose."""
    errors = trials[0].errors.clone()
    for held in folds(len(errors)):
        errors[held] = trials[choose(trials, ~held)].errors[held]
    return errors
