"""A test split made from a share of the training images. An image's pixels alone decide its side."""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from shiftplug._core.errors import ShiftplugError
from shiftplug._core.random_state import seeded
from shiftplug._data.image_set import Annotations, ImageSet
from shiftplug._data.preprocessing import Preprocessing

_DIGITS = 12  # of a hash, in hexadecimal. Saved sets hold these hashes, so they can never change.


def hash_of(image: np.ndarray[Any, Any]) -> str:
    """Of HWC pixels. It is the same for bytes and for those bytes over 255, and for grey in one channel or three."""
    if image.dtype.kind == "f" and np.abs(image * 255 - (levels := (image * 255).round().clip(0, 255))).max() < 1e-3:
        image = levels.astype(np.uint8)
    if np.array_equal(image[..., 0], image[..., -1]) and np.array_equal(image[..., 0], image[..., image.shape[2] // 2]):
        image = image[..., :1]
    return hashlib.sha256(image.tobytes()).hexdigest()[:_DIGITS]


def hashed(data: ImageSet) -> "Subset":
    """The same images, whose hashes are computed now and only once."""
    found = data if isinstance(data, Subset) else Subset(data, torch.arange(len(data)))
    _ = found.hashes
    return found


def released_holdout(labels: Tensor, share: float) -> Tensor:
    """Whether version 0.2 held each image out. The sets that it saved are still tested on those."""
    shuffled = torch.from_numpy(np.random.RandomState(0).permutation(len(labels)))
    by_class = shuffled[labels[shuffled].argsort(stable=True)].split(labels.unique(return_counts=True)[1].tolist())
    held = torch.zeros(len(labels), dtype=torch.bool)
    for rows in by_class:
        held[rows[: min(max(round(share * len(rows)), 1), len(rows) - 1)]] = True
    return held


class _AnnotationSubset(Annotations):
    def __init__(self, whole: Annotations, rows: list[int]) -> None:
        self.whole, self.rows, self.task, self.classes = whole, rows, whole.task, whole.classes

    def target(self, row: int) -> Any:
        return self.whole.target(self.rows[row])

    def objects(self, row: int) -> dict[str, Tensor]:
        return self.whole.objects(self.rows[row])

    def size(self, row: int) -> tuple[int, int]:
        return self.whole.size(self.rows[row])


class Subset(ImageSet):
    """The `rows` of `whole`."""

    def __init__(self, whole: ImageSet, rows: Tensor) -> None:
        self.whole, self.rows = whole, rows
        super().__init__(whole.labels[rows], whole.classes, whole.origin["source"], whole.numbers)
        self.annotate(whole.annotations and _AnnotationSubset(whole.annotations, rows.tolist()))
        self.findings, self.moments, self.origin = whole.findings, whole.moments, whole.origin.copy()
        self.preprocessing, self.fits_any_shape = whole.preprocessing, whole.fits_any_shape

    @cached_property
    def hashes(self) -> list[str]:
        """Of each image as it is stored, so that its name, label, file format and size when read do not count."""
        if isinstance(self.whole, Subset):
            return [self.whole.hashes[row] for row in self.rows.tolist()]
        with seeded(0):  # a user's Dataset may draw random numbers
            return list(map(hash_of, self.whole.stored_images(self.rows)))

    def with_preprocessing(self, preprocessing: Preprocessing) -> Self:
        changed = super().with_preprocessing(preprocessing)
        changed.whole = self.whole.with_preprocessing(preprocessing)
        return changed

    def read(self, rows: Tensor) -> Tensor:
        return self.whole.read(self.rows[rows])

    def check(self, rows: Tensor) -> None:
        self.whole.check(self.rows[rows])

    def uniform_size(self) -> tuple[int, int] | None:
        return self.whole.uniform_size()

    def files_of(self, rows: Tensor) -> tuple[Path, list[str]] | None:
        return self.whole.files_of(self.rows[rows])

    def stored_images(self, rows: Tensor) -> Iterator[np.ndarray[Any, Any]]:
        return self.whole.stored_images(self.rows[rows])

    def order(self) -> Tensor:
        return self._own(self.whole.order())

    def frame_order(self) -> Tensor:
        return self._own(self.whole.frame_order())

    def _own(self, order: Tensor) -> Tensor:
        return torch.searchsorted(self.rows, order[torch.isin(order, self.rows)])


class Holdout(Subset):
    """One side of the split: the images that are held out if `test`, or else the rest.

    An image is held out if its hash, as a fraction, is below `share`. So a smaller share lies within a larger one.
    """

    def __init__(self, whole: ImageSet, share: float, *, test: bool, held: Tensor | None = None) -> None:
        whole, self.share, self.is_test = hashed(whole), share, test
        self._fractions = torch.tensor([int(each, 16) / 16**_DIGITS for each in whole.hashes], dtype=torch.float64)
        held = self._fractions < share if held is None else held
        if not (held == test).any():
            raise ShiftplugError(
                f"holdout {share:g} leaves none of the {len(whole):,} images of {whole.origin['source']} to "
                f"{'test on; raise' if test else 'train on; lower'} it, or add different images"
            )
        super().__init__(whole, (held == test).nonzero()[:, 0])
        self.lost_classes = sorted(set(whole.labels.tolist()) - set(whole.labels[~held].tolist()))  # wholly held out
        side = f"{len(self):,} of the {len(whole):,} training images, {'' if test else 'not '}held out by {share:g}"
        self.findings = whole.findings.noting(side)
        self.origin |= {"kind": "user", "holdout": share}

    def as_released(self) -> "Holdout":
        found = Holdout(self.whole, self.share, test=self.is_test, held=released_holdout(self.whole.labels, self.share))
        found.origin = self.origin
        return found

    def require_every_class(self) -> None:
        """For the side that a set is to be made from."""
        if lost := self.lost_classes:
            most = min(float(self._fractions[self.whole.labels == label].max()) for label in lost)
            raise ShiftplugError(
                f"holdout {self.share:g} takes every image of class {self.classes[lost[0]]!r}, and leaves none to "
                f"train on; add images of it, or give --holdout {0.9 * most:.2g}"
            )
