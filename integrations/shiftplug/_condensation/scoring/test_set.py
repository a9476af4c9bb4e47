"""The real images that a trained network is tested on. Any that made the set are found by their pixels."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shiftplug._condensation.class_images import decode_rows
from shiftplug._condensation.scoring.training_data import TrainingData
from shiftplug._condensation.sets.files import predates_image_hashes
from shiftplug._core.errors import ShiftplugError, short_list, whole_number
from shiftplug._core.provenance import MADE_FROM
from shiftplug._core.random_state import seeded
from shiftplug._core.records import fingerprint
from shiftplug._data.class_matching import as_outputs
from shiftplug._data.image_set import ImageSet
from shiftplug._data.layouts.holdout import Holdout, Subset, hash_of, hashed, image_hashes, released_holdout
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._data.spellings import split_in

_MOST_COPIES = 0.1  # of the test images. Public data sets have a few in both splits; more means that there is no split.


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

    def outputs(self, classes: Sequence[str], present: Sequence[int]) -> Tensor:
        """The test labels as outputs of a network that has one for each `present` label of `classes`."""
        return as_outputs(self.real.labels, self.real.classes, classes, present)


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
    known = set(image_hashes(trained.images))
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
