"""What the readers and writers of each format need to know of a condensed set."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from shiftplug._condensation.sets.whitening import Whitening
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.paths import without_paths
from shiftplug._data.datasets import UnclippedImages

FIELDS = ("classes", "mean", "std", "provenance")  # saved as JSON, beside the tensors


class SetContents(UnclippedImages):
    mean: tuple[float, ...]
    std: tuple[float, ...]
    provenance: dict[str, Any]
    whitening: Whitening | None
    soft_labels: Tensor | None


def fields_of(small: SetContents) -> dict[str, Any]:
    """As they are saved. People share sets, so no path is absolute."""
    names = {key: value for key, value in small.provenance.items() if key == "whole_classes"}
    return {name: getattr(small, name) for name in FIELDS} | {"provenance": without_paths(small.provenance) | names}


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


def require_plain(small: SetContents, user: str) -> None:
    """`user` takes only the images and their hard labels."""
    needs = {"whitening": small.whitening, "soft labels": small.soft_labels}
    if lost := " and ".join(name for name, value in needs.items() if value is not None):
        raise ShiftplugError(
            f"{user} would train without this set's {lost}, and score lower; train with shiftplug.Training, or make "
            f"the set again with the provider's options for {lost} off (`shiftplug plugins` lists them)"
        )
