"""What the readers and writers of each format need to know of a condensed set."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from shiftplug._condensation.sets.whitening import Whitening
from shiftplug._data.datasets import UnclippedImages

FIELDS = ("classes", "mean", "std", "provenance")  # saved as JSON, beside the tensors


class SetContents(UnclippedImages):
    mean: tuple[float, ...]
    std: tuple[float, ...]
    provenance: dict[str, Any]
    whitening: Whitening | None
    soft_labels: Tensor | None


def fields_of(small: SetContents) -> dict[str, Any]:
    return {name: getattr(small, name) for name in FIELDS}


def training_tensors(small: SetContents) -> dict[str, Tensor]:
    """The set's whitening and soft labels, under the names that every format saves them by."""
    tensors = {} if small.soft_labels is None else {"soft_labels": small.soft_labels}
    if small.whitening is not None:
        tensors |= {"whitening_colours": small.whitening.colours, "whitening_gains": small.whitening.gains}
    return tensors


def training_arguments(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """From `training_tensors`, among others, back to the arguments of a `CondensedSet`."""
    whitened = "whitening_colours" in tensors or "whitening_gains" in tensors
    whitening = Whitening(tensors["whitening_colours"], tensors["whitening_gains"]) if whitened else None
    return {"whitening": whitening, "soft_labels": tensors.get("soft_labels")}


def has_own_training(small: SetContents) -> bool:
    """Whether it asks for more than an augmentation. A reader that would overlook this must refuse the file."""
    return bool(training_tensors(small) or set(small.provenance.get("training", ())) - {"augment", "flip"})


def warn_of_unused_training(small: SetContents, user: str) -> None:
    """`user` takes only the images and their hard labels."""
    if training_tensors(small):
        warnings.warn(
            f"{user} will not use this set's whitening or soft labels, so expect a lower score; train with "
            "shiftplug.Training, or make a set that has neither",
            stacklevel=3,
        )
