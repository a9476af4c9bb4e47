"""What a scored network is trained on: a condensed set, a folder that one was exported to, or all the real data."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

import torch

from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._condensation.sets.contents import training_tensors
from shiftplug._condensation.sets.folder_export import exported_fields, safe_name
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.limits import check_memory
from shiftplug._core.provenance import FULL_DATA, MADE_FROM, SetRecord
from shiftplug._core.records import fingerprint
from shiftplug._data.datasets import as_classified
from shiftplug._data.image_set import ImageSet
from shiftplug._data.load import load_data


@dataclass(frozen=True)
class TrainingData:
    name: str  # for a folder, its path
    images: ImageSet
    record: Mapping[str, Any] | None = None  # real data has none
    small: CondensedSet | None = None  # nor has a folder, until its images are read

    @classmethod
    def of(cls, given: Any) -> Self:
        if isinstance(given, cls):
            return given
        if isinstance(given, CondensedSet):
            return cls(given.provenance.get("file", "the set"), as_classified(given), given.provenance, given)
        if not isinstance(given, str | os.PathLike):
            return cls("the training data", as_classified(given))
        if not (given and Path(given).expanduser().is_dir()):
            kind = type(given).__name__
            raise ShiftplugError(f"score takes a CondensedSet or an exported folder, not {kind}; see CondensedSet.load")
        return cls(os.fspath(given), load_data(given, layout="classes"), exported_fields(given).get("provenance", {}))

    @property
    def origin(self) -> Mapping[str, Any]:
        """Of the data that made the set."""
        return (self.record or {}).get("data", {})

    def load(
        self, test_classes: Sequence[str], resize: Callable[[ImageSet], ImageSet] = lambda folder: folder
    ) -> CondensedSet | ImageSet:
        """The set, or the real data. `resize` chooses how a folder's images are read."""
        if self.record is None or self.small is not None:
            return self.images if self.small is None else self.small
        folder = resize(self.images)
        advice = "to train on a whole data set, give --whole, or a Dataset in Python"
        check_memory((len(folder), *folder.read(torch.tensor([0])).shape[1:]), f"the images of {self.name}", advice)
        fields = exported_fields(self.name)
        fields["provenance"] = {**self.record, "file": self.name, "folder": True}
        return CondensedSet(folder.batch(torch.arange(len(folder))), *_as_exported(folder, test_classes), **fields)


def _as_exported(folder: ImageSet, test_classes: Sequence[str]) -> tuple[torch.Tensor, list[str]]:
    """The labels and classes of the set that `folder` was exported from.

    `export` puts the label before each name, as in `0_zebra`, if the names do not sort or are not safe in a path.
    """
    parts = [match for name in folder.classes if (match := re.fullmatch(r"([0-9]{1,5})_(.*)", name))]
    numbers = [int(part[1]) for part in parts]
    if len(set(numbers)) < len(folder.classes) or set(folder.classes) & set(test_classes):
        return folder.labels, folder.classes
    safe = list(map(safe_name, test_classes))
    classes = [str(label) for label in range(max(numbers) + 1)]
    for label, part in zip(numbers, parts, strict=True):
        alike = [place for place, name in enumerate(safe) if name == part[2]]
        classes[label] = test_classes[label if label in alike else alike[0]] if alike else part[2]
    return torch.tensor(numbers)[folder.labels], classes


def set_record(small: CondensedSet) -> SetRecord:
    made = {key: value for key, value in small.provenance.items() if key not in ("loss", MADE_FROM)}
    sha256 = fingerprint([small.images, small.labels, *training_tensors(small).values()])
    classes = len(small.labels.unique())
    return cast(SetRecord, made) | SetRecord(images=len(small), classes=classes, sha256=sha256, packed=small.packed)


def full_data_record(real: ImageSet, sha256: str) -> SetRecord:
    made_from = real.origin | {"images": len(real), "sha256": sha256}
    return SetRecord(provider=FULL_DATA, data=made_from, images=len(real), sha256=sha256)
