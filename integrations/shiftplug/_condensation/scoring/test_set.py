"""The real images that a trained network is tested on, of which none made the set."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from shiftplug._condensation.class_images import decode_rows
from shiftplug._condensation.networks.backprop import Backprop
from shiftplug._condensation.scoring.training_sets import open_folder
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._condensation.sets.folder_export import exported_fields
from shiftplug._core.errors import ShiftplugError, short_list, whole_number
from shiftplug._core.provenance import MADE_FROM, DataOrigin
from shiftplug._core.random_state import seeded
from shiftplug._core.records import fingerprint
from shiftplug._data.class_matching import as_outputs
from shiftplug._data.datasets import as_classified
from shiftplug._data.disk_array import in_pieces, piece_rows
from shiftplug._data.image_set import ImageSet, as_float
from shiftplug._data.layouts.holdout import Holdout, Subset, hash_of, hashed, image_hashes, released_holdout
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._data.spellings import split_in

# The real images that a trained network is tested on.


def read_like_set(real: ImageSet, shape: Sequence[int], resized: bool) -> ImageSet:
    """Image files are read at `shape` (C, H, W). Arrays are resized only if the set's own data was `resized`."""
    if real.fits_any_shape or resized:
        return real.with_preprocessing(replace(real.preprocessing, size=(shape[1], shape[2]), channels=shape[0]))
    return real


def check_same_shape(of_set: Sequence[int], of_real: Sequence[int], real_images: str) -> None:
    if tuple(of_set) != tuple(of_real):
        ours, theirs = (" x ".join(map(str, each)) for each in (of_set, of_real))
        raise ShiftplugError(f"the set's images are {ours}, but {real_images} are {theirs}")


class TestSet:
    """The images of `real`, for networks that take `shape` (C, H, W)."""

    def __init__(self, real: ImageSet, shape: Sequence[int], resized: bool, seed: int) -> None:
        real = read_like_set(real, shape, resized)
        with seeded(seed, 0):  # a user's Dataset may draw random numbers
            self.stored, self.rows = decode_rows(real, torch.arange(len(real)))
        self.classes, self.labels, self.origin = real.classes, real.labels, real.origin
        check_same_shape(shape, self.stored.shape[1:], f"those of {real.origin['source']}")
        self.pieces = len(self.rows.split(piece_rows(shape)))

    def outputs(self, classes: Sequence[str], present: Sequence[int]) -> Tensor:
        """The test labels as outputs of a network that has one for each `present` label of `classes`."""
        return as_outputs(self.labels, self.classes, classes, present)

    def record(self, outputs: Tensor) -> DataOrigin:
        sha256 = fingerprint(chain(in_pieces(self.stored, self.rows), [outputs]))
        return self.origin | {"images": len(self.rows), "sha256": sha256}

    def accuracy(
        self, network: nn.Module, outputs: Tensor, preprocess: Callable[[Tensor], Tensor], tick: Callable[[], None]
    ) -> float:
        device, predicted = next(network.parameters()).device, []
        for piece in in_pieces(self.stored, self.rows):
            images = preprocess(as_float(piece.to(device)))
            predicted.append(Backprop().logits(network.eval(), images).argmax(1))
            tick()
        return 100 * int((torch.cat(predicted).cpu() == outputs).sum()) / len(outputs)


# Keeps the images that made a set out of its test. They are known by their pixels, whatever their names.


_MOST_COPIES = 0.1  # of the test images. Public data sets have a few in both splits; more means that there is no split.


@dataclass(frozen=True)
class Trained:
    """What a network is to be trained on. Real data has no `record`."""

    name: str
    images: ImageSet
    record: Mapping[str, Any] | None = None
    is_foreign: bool = False  # a folder or another tool's file

    @classmethod
    def of(cls, given: Any) -> Self:
        if isinstance(given, str | os.PathLike):
            return cls(os.fspath(given), open_folder(given), exported_fields(given).get("provenance", {}), True)
        if not isinstance(given, CondensedSet):
            return cls("the training data", as_classified(given))
        record = given.provenance
        return cls(record.get("file", "the set"), as_classified(given), record, "file" in record.get("options", {}))

    @property
    def origin(self) -> Mapping[str, Any]:
        return (self.record or {}).get("data", {})

    @property
    def is_released(self) -> bool:
        """Whether it was made by version 0.2, which kept one hash of all its data."""
        return "sha256" in self.origin and MADE_FROM not in (self.record or {})

    def seen(self, test: Subset, split: ImageSet) -> Tensor:
        """Whether each image of `test`, which is taken from `split`, is one of these or helped to make them."""
        known = set(image_hashes(self.images))
        if self.record is not None and MADE_FROM in self.record:
            known.update(self.record[MADE_FROM].split())
        elif self.record is not None:
            channels, *size = self.images.read(torch.tensor([0])).shape[1:]
            alike = _pieces(test, replace(test.preprocessing, size=(size[0], size[1]), channels=channels))
            resized = (hash_of(image) for piece in alike for image in piece.permute(0, 2, 3, 1).numpy())
            known.update([own for own, small in zip(test.hashes, resized, strict=True) if small in known])
            known.update(self._rebuilt(split))
        return torch.tensor([each in known for each in test.hashes])

    def _rebuilt(self, split: ImageSet) -> list[str]:
        """The hashes of the images that made a set which does not list them."""
        whole, origin = split.whole if isinstance(split, Holdout) else split, self.origin
        if self.is_released:
            kept = ~released_holdout(whole.labels, origin["holdout"]) if "holdout" in origin else whole.labels >= 0
            rows = kept.nonzero()[:, 0]
            made = Subset(whole, rows[whole.labels[rows].argsort(stable=True)])
            readings: list[Any] = [{"size": origin.get("size")}]
            readings += [each["preprocessing"] for each in (self.record or {}).get("backbones", [])]
            for reading in readings if len(made) == origin.get("images") else ():
                fields: Any = {key: tuple(each) if isinstance(each, list) else each for key, each in reading.items()}
                if fingerprint(_pieces(made, Preprocessing(**fields | {"channels": None}))) == origin["sha256"]:
                    return made.hashes
        place, made_in = Path(split.origin["source"]), Path(origin.get("source", "")).resolve()
        is_test_split = split.findings.others or split_in(place.stem) in ("test", "val")
        is_own_data = "holdout" in origin or (place.exists() and place.resolve() == made_in)
        if self.is_released and (isinstance(split, Holdout) or (is_own_data and not is_test_split)):
            raise ShiftplugError(
                f"{self.name} is from an earlier release, and {place} is not the data that made it, so which of its "
                "images are fit to test on cannot be told; give that data unchanged, or condense again"
            )
        may_be_its_data = not self.record and place.exists() and not is_test_split
        if self.is_foreign and (isinstance(split, Holdout) or may_be_its_data):
            raise ShiftplugError(
                f"{self.name} does not record which images made it, so {place} may have; score the file that condense "
                "wrote, or give other images as a folder or an .npz called test, with no holdout"
            )
        return []


def _pieces(data: ImageSet, reading: Preprocessing) -> Iterator[Tensor]:
    return map(data.with_preprocessing(reading).read, torch.arange(len(data)).split(32))


def are_too_many(seen: Tensor) -> bool:
    return bool(seen.all() or seen.sum() > max(1, _MOST_COPIES * len(seen)))


def as_split_for(sets: Sequence[Any], data: Any) -> Any:
    """`data`; but if it is a side of a holdout and a set is from version 0.2, the side that that version took."""
    if not isinstance(data, Holdout):
        return data
    made = (Trained.of(each) for each in sets if isinstance(each, CondensedSet | str | os.PathLike))
    return data.as_released() if any(each.is_released and "holdout" in each.origin for each in made) else data


def unseen(test: ImageSet, sets: Sequence[Any], limit: int | None, seed: int) -> ImageSet:
    """Up to `limit` images of `test`, of which none made any of `sets`. A few copies are left out, and more refused."""
    test, source = as_split_for(sets, test), test.origin["source"]
    with seeded(seed, 0):  # a user's Dataset may draw random numbers
        rows = test.order()
        if isinstance(test, Holdout) and 0 < len(lost := test.lost_classes) < len(test.labels.unique()):
            names = short_list(test.classes[label] for label in lost)
            warnings.warn(f"not tested, since the holdout leaves no image of them to train on: {names}", stacklevel=1)
            rows = rows[~torch.isin(test.labels[rows], torch.tensor(lost))]
        rows = rows[: None if limit is None else whole_number("limit", limit)].sort().values
        trained = [Trained.of(as_split_for(sets, each)) for each in sets]
    chosen, copies = hashed(Subset(test, rows)), torch.zeros(len(rows), dtype=torch.bool)
    for each in trained:
        if are_too_many(seen := each.seen(chosen, test)):
            raise ShiftplugError(
                f"{int(seen.sum()):,} of the {len(seen):,} test images of {source} are also in "
                f"{'' if each.record is None else 'the data that made '}{each.name}; {_advice(each, test)}"
            )
        copies |= seen
    if copies.any():
        warnings.warn(f"left out of {source}: {int(copies.sum()):,} copies of training images", stacklevel=1)
    return test if len(rows) == len(test) and not copies.any() else Subset(test, rows[~copies])


def _advice(trained: Trained, test: ImageSet) -> str:
    share, python = trained.origin.get("holdout"), "(holdout= of load_data in Python)"
    if trained.record is None:
        return f"test on other images, or hold some out with --holdout 0.2 {python}"
    if share is None:
        return f"test on other images, or condense again and score, both with --holdout 0.2 {python}"
    if test.origin.get("holdout", 1) > share:
        return f"test on those that it left out, with --holdout {share:g} {python}"
    return "its holdout is not that of the other sets, since they are from different releases; score it alone"
