"""Which frames are most worth labelling."""

from torch import Tensor

from shiftplug._data.central import central_rows


def most_worth_labelling(features: Tensor, logits: Tensor | None, count: int, seed: int) -> Tensor:
    """`count` rows of `features` (N, width). `logits` are a classifier's."""
    return central_rows(features, count, seed=seed)
