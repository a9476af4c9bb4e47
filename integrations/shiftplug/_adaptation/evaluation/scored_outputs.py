"""Which outputs a prediction is chosen among, when the data has only some of the model's classes."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shiftplug._core.errors import ShiftplugError
from shiftplug._data.image_set import ImageSet


@dataclass(frozen=True)
class ScoredOutputs:
    present: Tensor  # the labels that the data has classes for, in rising order
    count: int  # of the model's outputs
    masked: bool  # whether the others are left out

    def record(self) -> dict[str, object]:
        return {"score_on": "present" if self.masked else "all", "outputs": [len(self.present), self.count]}

    def scored(self, logits: Tensor) -> Tensor:
        """With minus infinity for the outputs that may not win."""
        if not self.masked:
            return logits
        return torch.full_like(logits, -torch.inf).index_copy_(1, self.present, logits[:, self.present])


def check_score_on(score_on: str | None) -> None:
    if score_on not in (None, "all", "present"):
        raise ShiftplugError(f"score_on is all or present, not {score_on!r}")


def scored_outputs(sets: Sequence[ImageSet], count: int, score_on: str | None) -> ScoredOutputs | None:
    """None if there is nothing to choose: the data has every class, or is plain arrays and nothing was asked."""
    declared = [torch.tensor(list(data.numbers.values())) for data in sets if data.numbers]
    present = torch.cat([*declared, *(data.labels for data in sets)]).unique()
    present = present[present < count]
    if len(present) == count or not (score_on or declared):
        return None
    if score_on is None:
        warnings.warn(
            f"the data has {len(present):,} of the model's {count:,} classes, and any output may win; "
            "--score-on present scores on those alone, as ImageNet-R does, and --score-on all ends this warning",
            stacklevel=1,
        )
    return ScoredOutputs(present, count, score_on == "present")
