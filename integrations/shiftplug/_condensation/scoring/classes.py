"""Pairs the classes of the test images with those of the images that were trained on."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shiftplug._core.errors import ShiftplugError, short_list


def as_outputs(labels: Tensor, own: Sequence[str], classes: Sequence[str], present: Sequence[int]) -> Tensor:
    """Test `labels`, of the classes `own`, as outputs of a network that has one for each `present` label of `classes`.

    Classes are paired by name, since a test folder may lack one. Where a side has only numbers, by label.
    """
    named = all(len(set(names)) == len(names) and not "".join(names).isdecimal() for names in (classes, own))
    outputs = {classes[label] if named else label: output for output, label in enumerate(present)}
    keys = [own[label] if named else label for label in labels.tolist()]
    if unknown := set(keys) - outputs.keys():
        raise ShiftplugError(f"the set has no image of these test classes: {short_list(sorted(map(repr, unknown)))}")
    return torch.tensor([outputs[key] for key in keys])
