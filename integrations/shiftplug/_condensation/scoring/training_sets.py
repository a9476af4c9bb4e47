"""What may be scored, and its record: a condensed set, a folder that one was exported to, or all the real data."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import torch

from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._condensation.sets.contents import training_tensors
from shiftplug._condensation.sets.folder_export import exported_fields, safe_name
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import PathLike
from shiftplug._core.limits import check_memory
from shiftplug._core.provenance import FULL_DATA, MADE_FROM, SetRecord
from shiftplug._core.records import fingerprint
from shiftplug._data.datasets import as_classified
from shiftplug._data.image_set import ImageSet
from shiftplug._data.load import load_data


def training_set(
    given: Any, read: Callable[[ImageSet], ImageSet], test_classes: Sequence[str]
) -> CondensedSet | ImageSet:
    """`read` chooses how a folder's images are resized."""
    if not isinstance(given, str | os.PathLike):
        return given if isinstance(given, CondensedSet) else as_classified(given)
    found = read(open_folder(given))
    shape = len(found), *found.read(torch.tensor([0])).shape[1:]
    check_memory(shape, f"the images of {given}", "to train on a whole data set, give --whole, or a Dataset in Python")
    labels, classes = _as_exported(found, test_classes)
    fields = exported_fields(given)
    fields["provenance"] = fields.get("provenance", {}) | {"file": os.fspath(given), "folder": True}
    return CondensedSet(found.batch(torch.arange(len(found))), labels, classes, **fields)


def open_folder(given: PathLike) -> ImageSet:
    if not (given and Path(given).expanduser().is_dir()):
        kind = type(given).__name__
        raise ShiftplugError(f"score takes a CondensedSet or an exported folder, not {kind}; see CondensedSet.load")
    return load_data(given, layout="classes")


def _as_exported(found: ImageSet, test_classes: Sequence[str]) -> tuple[torch.Tensor, list[str]]:
    """The labels and classes of the set that `found` was exported from.

    `export` puts the label before each name, as in `0_zebra`, if the names do not sort or are not safe in a path.
    """
    parts = [match for name in found.classes if (match := re.fullmatch(r"([0-9]{1,5})_(.*)", name))]
    numbers = [int(part[1]) for part in parts]
    if len(set(numbers)) < len(found.classes) or set(found.classes) & set(test_classes):
        return found.labels, found.classes
    safe = list(map(safe_name, test_classes))
    classes = [str(label) for label in range(max(numbers) + 1)]
    for label, part in zip(numbers, parts, strict=True):
        alike = [place for place, name in enumerate(safe) if name == part[2]]
        classes[label] = test_classes[label if label in alike else alike[0]] if alike else part[2]
    return torch.tensor(numbers)[found.labels], classes


def set_record(small: CondensedSet) -> SetRecord:
    made = {key: value for key, value in small.provenance.items() if key not in ("loss", MADE_FROM)}
    sha256 = fingerprint([small.images, small.labels, *training_tensors(small).values()])
    classes = len(small.labels.unique())
    return cast(SetRecord, made) | SetRecord(images=len(small), classes=classes, sha256=sha256, packed=small.packed)


def full_data_record(real: ImageSet, sha256: str) -> SetRecord:
    made_from = real.origin | {"images": len(real), "sha256": sha256}
    return SetRecord(provider=FULL_DATA, data=made_from, images=len(real), sha256=sha256)
