"""What the writers of each format need from a condensed set."""

from typing import Any

from shiftplug._data.datasets import UnclippedImages

FIELDS = ("classes", "mean", "std", "provenance")  # saved as JSON, beside the tensors


class SetContents(UnclippedImages):
    mean: tuple[float, ...]
    std: tuple[float, ...]
    provenance: dict[str, Any]


def fields_of(small: SetContents) -> dict[str, Any]:
    return {name: getattr(small, name) for name in FIELDS}
