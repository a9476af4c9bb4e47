"""Which frames are corrected: those that look like a labelled one, and not like the clean images."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_REACH = 3  # times the distance within which nine of ten labelled frames have another. It holds 99% of their stream
_MIN_REACH = 1.0  # in usual variances of the image statistics, since a fixed camera's frames hardly differ
_MAX_CHANGED = 0.02  # of the predictions for clean images
_MIN_CHANGED = 0.25  # it is taken to change at least this fraction of those that it corrects
_PENALTY = 3.0
_FEATURE_WEIGHT = 4  # beside the image statistics, whose rows are about this much longer


@dataclass(frozen=True)
class Gate:
    statistics: Tensor  # of the labelled frames
    reach: Tensor
    plane: Tensor  # weights and a bias, whose product is negative for clean images; empty if none were given

    @classmethod
    def around(cls, statistics: Tensor) -> "Gate":
        nearest = _distances(statistics, statistics).fill_diagonal_(torch.inf).amin(1)
        return cls(statistics, (_REACH * nearest.quantile(0.9)).clamp(min=_MIN_REACH), statistics.new_empty(0))

    def in_reach(self, statistics: Tensor) -> Tensor:
        """Whether each frame is near each labelled one: (frames, labels)."""
        return _distances(statistics, self.statistics.to(statistics)) < self.reach.to(statistics)

    def is_shifted(self, rows: Tensor) -> Tensor:
        """`rows` are image statistics, or those of `joined`."""
        if not len(self.plane):
            return torch.ones_like(rows[:, 0], dtype=torch.bool)
        return F.pad(rows, (0, 1), value=1) @ self.plane.to(rows) > 0

    def without(self, clean: Tensor, labelled: Tensor, changed: float) -> tuple["Gate", Tensor]:
        """With a plane between these rows; and whether each labelled frame would pass, if it had been left out.

        `changed` is the fraction of predictions that the correction changes. The fewer, the more clean images may pass.
        """
        centre, counts = (labelled.mean(0) + clean.mean(0)) / 2, [len(labelled), len(clean)]
        rows = F.pad(torch.cat([labelled, clean]) - centre, (0, 1), value=1).double()
        targets = torch.cat([rows.new_ones(counts[0]), -rows.new_ones(counts[1])])
        penalties = torch.where(targets > 0, _PENALTY * counts[0] / counts[1], _PENALTY)  # so both weigh the same
        inverse = torch.linalg.inv(rows @ rows.T + penalties.diag())
        dual = inverse @ targets
        of_labelled, of_clean = (targets - dual / inverse.diagonal()).split(counts)  # ridge's leave-one-out scores
        least = of_clean.quantile(1 - _MAX_CHANGED / max(changed, _MIN_CHANGED))
        threshold = max(least, (least + of_labelled.quantile(0.05)) / 2)  # half-way, if there is room
        plane = (dual @ rows).float()
        plane[-1] -= centre @ plane[:-1] + threshold
        return Gate(self.statistics, self.reach, plane), of_labelled > threshold


def joined(statistics: Tensor, features: Tensor) -> Tensor:
    """The model's features tell styles apart better, but a filter must be chosen before there are any."""
    return torch.cat([statistics, _FEATURE_WEIGHT * features], dim=1)


def _distances(rows: Tensor, others: Tensor) -> Tensor:
    return (rows[:, None] - others).square().mean(2)
