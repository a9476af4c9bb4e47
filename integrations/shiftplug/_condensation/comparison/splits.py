"""The images that sets are made from, and the others that they are tested on."""

import os
from collections.abc import Mapping
from typing import Any

import torch

from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import PathLike
from shiftplug._core.random_state import seeded
from shiftplug._data.datasets import Data, as_classified
from shiftplug._data.image_set import ImageSet
from shiftplug._data.layouts.holdout import Holdout, Subset
from shiftplug._data.load import has_test_split, load_data
from shiftplug._data.parts import ReadOptions

HOLDOUT = 0.2


def train_and_test(
    data: Data | PathLike, test: Data | None, reading: Mapping[str, Any], root: PathLike | None = None
) -> tuple[ImageSet, ImageSet]:
    """`reading` has keywords of `load_data`. Without `test`, or a test split, a share of `data` is held out."""
    options = ReadOptions(**reading)
    if test is not None and options.holdout is not None:
        raise ShiftplugError("holdout makes a test set, and one is given; leave out one of them")
    with seeded(0):  # a user's Dataset may draw random numbers
        if not isinstance(data, str | os.PathLike):
            whole = as_classified(data)
        else:
            whole = load_data(data, split="train", root=root, **{**reading, "holdout": None})
            if test is None and options.holdout is None and has_test_split(data, options):
                test = load_data(data, split="test", root=root, **reading)
        if test is not None:
            return whole, as_classified(test)
    train = Holdout(whole, options.holdout or HOLDOUT, test=False)
    # As a plain subset it may lack a class, which is then left out of the test.
    return Subset(train, torch.arange(len(train))), Holdout(train.whole, train.share, test=True)
