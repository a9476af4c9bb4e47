"""What a scored network is trained on, and the real images that it is tested on. Any overlap is found by pixels."""

import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor

from shiftplug._condensation.class_images import decode_rows
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._condensation.sets.files import predates_image_hashes, training_tensors
from shiftplug._condensation.sets.folder_export import exported_fields, safe_name
from shiftplug._core.errors import ShiftplugError, short_list, whole_number
from shiftplug._core.limits import check_memory
from shiftplug._core.provenance import FULL_DATA, MADE_FROM, SetRecord
from shiftplug._core.random_state import seeded
from shiftplug._core.records import fingerprint
from shiftplug._data.datasets import as_classified, load_data
from shiftplug._data.image_set import ImageSet
from shiftplug._data.layouts.holdout import Holdout, Subset, hash_of, hashed, released_holdout
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._data.spellings import split_in

_MOST_COPIES = 0.1  # of the test images. Public data sets have a few in both splits; more means that there is no split.


@dataclass(frozen=True)
class TrainingData:
    """A condensed set, a folder that one was exported to, or all the real data."""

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


def read_like_set(real: ImageSet, shape: Sequence[int], resized: bool, name: str) -> ImageSet:
    """Image files are read at `shape` (C, H, W). Arrays are resized only if the set's own data was `resized`."""
    if real.fits_any_shape or resized:
        real = real.with_preprocessing(replace(real.preprocessing, size=(shape[1], shape[2]), channels=shape[0]))
    with seeded(0):  # a user's Dataset may draw random numbers
        found = real.read(torch.tensor([0])).shape[1:]
    if found != tuple(shape):
        ours, theirs = (" x ".join(map(str, each)) for each in (shape, found))
        raise ShiftplugError(f"the set's images are {ours}, but {name} are {theirs}")
    return real


class TestSet:
    """The images of `real`, decoded for networks that take `shape` (C, H, W)."""

    def __init__(self, real: ImageSet, shape: Sequence[int], resized: bool, seed: int) -> None:
        self.real = read_like_set(real, shape, resized, f"those of {real.origin['source']}")
        with seeded(seed, 0):
            self.stored, self.rows = decode_rows(self.real, torch.arange(len(real)))


def unseen(test: ImageSet, sets: Sequence[Any], limit: int | None, seed: int) -> ImageSet:
    """Up to `limit` images of `test`, of which none made any of `sets`. A few copies are left out, and more refused."""
    with seeded(seed, 0):  # a user's Dataset may draw random numbers
        trained = list(map(TrainingData.of, sets))
        test, source = as_split_for(trained, test), test.origin["source"]
        rows = test.order()
    if isinstance(test, Holdout) and 0 < len(lost := test.lost_classes) < len(test.labels.unique()):
        names = short_list(test.classes[label] for label in lost)
        warnings.warn(f"not tested, since the holdout leaves no image of them to train on: {names}", stacklevel=1)
        rows = rows[~torch.isin(test.labels[rows], torch.tensor(lost))]
    rows = rows[: None if limit is None else whole_number("limit", limit)].sort().values
    chosen, copies = hashed(Subset(test, rows)), torch.zeros(len(rows), dtype=torch.bool)
    for each in trained:
        if are_too_many(seen := seen_in(each, chosen, test)):
            raise ShiftplugError(
                f"{int(seen.sum()):,} of the {len(seen):,} test images of {source} are also in "
                f"{'' if each.record is None else 'the data that made '}{each.name}; {_advice(each, test)}"
            )
        copies |= seen
    if copies.any():
        warnings.warn(f"left out of {source}: {int(copies.sum()):,} copies of training images", stacklevel=1)
    return test if len(rows) == len(test) and not copies.any() else Subset(test, rows[~copies])


def are_too_many(seen: Tensor) -> bool:
    return bool(seen.all() or seen.sum() > max(1, _MOST_COPIES * len(seen)))


def seen_in(trained: TrainingData, test: Subset, split: ImageSet) -> Tensor:
    """Whether each image of `test`, which is taken from `split`, is in `trained` or helped to make it."""
    known = set(hashed(trained.images).hashes)
    if trained.record is not None and MADE_FROM in trained.record:
        known.update(trained.record[MADE_FROM].split())
    elif trained.record is not None:
        channels, *size = trained.images.read(torch.tensor([0])).shape[1:]
        alike = _pieces(test, replace(test.preprocessing, size=(size[0], size[1]), channels=channels))
        resized = (hash_of(image) for piece in alike for image in piece.permute(0, 2, 3, 1).numpy())
        known.update([own for own, small in zip(test.hashes, resized, strict=True) if small in known])
        if rebuilt := _rebuilt_hashes(trained, split.whole if isinstance(split, Holdout) else split):
            known.update(rebuilt)
        else:
            _refuse_possible_overlap(trained, split)
    return torch.tensor([each in known for each in test.hashes])


def _advice(trained: TrainingData, test: ImageSet) -> str:
    share, python = trained.origin.get("holdout"), "(holdout= of load_data in Python)"
    if trained.record is None:
        return f"test on other images, or hold some out with --holdout 0.2 {python}"
    if share is None:
        return f"test on other images, or condense again and score, both with --holdout 0.2 {python}"
    if test.origin.get("holdout", 1) > share:
        return f"test on those that it left out, with --holdout {share:g} {python}"
    return "its holdout is not that of the other sets, since they are from different releases; score it alone"


# Sets that do not list the images that made them: other tools', and those of versions up to 0.2.


def as_split_for(sets: Sequence[TrainingData], data: ImageSet) -> ImageSet:
    """`data`; but if it is a side of a holdout and a set is from version 0.2, the side that that version took."""
    is_old = any(predates_image_hashes(each.record or {}) and "holdout" in each.origin for each in sets)
    return data.as_released() if is_old and isinstance(data, Holdout) else data


def _rebuilt_hashes(trained: TrainingData, whole: ImageSet) -> list[str]:
    """Of the images of `whole` that made an old set, if they have the one hash that it kept of all its data."""
    record, origin = trained.record or {}, trained.origin
    if not predates_image_hashes(record):
        return []
    kept = ~released_holdout(whole.labels, origin["holdout"]) if "holdout" in origin else whole.labels >= 0
    rows = kept.nonzero()[:, 0]
    made = Subset(whole, rows[whole.labels[rows].argsort(stable=True)])
    readings = [{"size": origin.get("size")}, *(each["preprocessing"] for each in record.get("backbones", []))]
    for reading in readings if len(made) == origin.get("images") else ():
        fields: Any = {key: tuple(each) if isinstance(each, list) else each for key, each in reading.items()}
        if fingerprint(_pieces(made, Preprocessing(**fields | {"channels": None}))) == origin["sha256"]:
            return made.hashes
    return []


def _refuse_possible_overlap(trained: TrainingData, split: ImageSet) -> None:
    record, origin, is_holdout = trained.record or {}, trained.origin, isinstance(split, Holdout)
    place, made_in = Path(split.origin["source"]), Path(origin.get("source", "")).resolve()
    is_test_split = split.findings.others or split_in(place.stem) in ("test", "val")
    is_own_data = "holdout" in origin or (place.exists() and place.resolve() == made_in)
    if predates_image_hashes(record) and (is_holdout or (is_own_data and not is_test_split)):
        raise ShiftplugError(
            f"{trained.name} is from an earlier release, and {place} is not the data that made it, so which of its "
            "images are fit to test on cannot be told; give that data unchanged, or condense again"
        )
    is_foreign = trained.small is None or "file" in record.get("options", {})  # a folder, or another tool's file
    if is_foreign and (is_holdout or (not record and place.exists() and not is_test_split)):
        raise ShiftplugError(
            f"{trained.name} does not record which images made it, so {place} may have; score the file that condense "
            "wrote, or give other images as a folder or an .npz called test, with no holdout"
        )


def _pieces(data: ImageSet, reading: Preprocessing) -> Iterator[Tensor]:
    return map(data.with_preprocessing(reading).read, torch.arange(len(data)).split(32))
