"""The one form that all labelled images take inside shiftplug."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import Dataset

from shiftplug._limits import check_images, check_training_shape
from shiftplug._runtime import seeded
from shiftplug.data._preprocessing import Preprocessing
from shiftplug.data._shelf import Shelf, keep, piece_rows

Moments = tuple[tuple[float, ...], tuple[float, ...]]


def as_float(images: Tensor) -> Tensor:
    """Bytes, or floats, as float32 on the [0, 1] scale."""
    return images.float() / 255 if images.dtype == torch.uint8 else images.float()


def channel_moments(batches: Iterable[Tensor]) -> Moments:
    """Each channel's mean and standard deviation. A constant channel gets 1, so that dividing is safe."""
    total = squares = torch.zeros((), dtype=torch.float64)
    pixels = 0
    for batch in batches:
        for chunk in batch.split(piece_rows(batch.shape[1:])):
            values = as_float(chunk).double()
            total, squares = total + values.sum((0, 2, 3)), squares + values.square().sum((0, 2, 3))
            pixels += values[:, 0].numel()
    mean = total / pixels
    std = (squares / pixels - mean.square()).clamp(min=0).sqrt()
    return tuple(mean.tolist()), tuple(std.where(std > 1e-6, 1.0).tolist())


class ImageSet(Dataset[tuple[Tensor, int]]):
    """A Dataset of float CHW images on the [0, 1] scale, whose labels are known without reading an image."""

    def __init__(self, labels: Tensor, classes: Sequence[str], source: str) -> None:
        check_images(len(labels), (), source)
        self.labels = labels
        self.classes = list(classes)  # a label is an index into this
        self.origin: dict[str, Any] = {"source": source, "kind": "user"}  # or "official", "regenerated"
        self.preprocessing = Preprocessing()
        self.severity: int | None = None  # of its corruption, if `at_severity` can give the others
        self.moments: Moments | None = None  # each channel's mean and std, where they are published

    def read(self, rows: Tensor) -> Tensor:
        """The images of `rows`, NCHW, as bytes or as floats."""
        raise NotImplementedError

    def decoded(self, rows: Tensor) -> tuple[Tensor | Shelf, Tensor]:
        """Where the images of `rows` can be read quickly and often, and their rows there."""
        first, rest = self.read(rows[:1]), rows[1:]
        pieces = map(self.read, rest.split(piece_rows(first.shape[1:])) if len(rest) else ())
        return keep(chain([first], pieces), len(rows)), torch.arange(len(rows))

    def training_shape(self) -> tuple[int, ...]:
        """An image's (C, H, W), if a network may be trained on such images. Reads one."""
        check_training_shape((1, *(self.preprocessing.size or (1, 1))), self.origin["source"])
        with seeded(0):  # a user's Dataset may draw random numbers
            shape = tuple(self.read(torch.tensor([0])).shape[1:])
        check_training_shape(shape, self.origin["source"])
        return shape

    def check(self, rows: Tensor) -> None:
        """Refuse now any of `rows` that could not be read later."""

    def cached(self, rows: Tensor) -> bool:
        """Whether `rows` can be read with no slow work."""
        return True

    def cache(self, rows: Tensor) -> None:
        """Do that work now."""

    def at_severity(self, severity: int) -> Self:
        raise NotImplementedError

    def labelled_for(self, outputs: int) -> Self:
        """The same set, labelled for a model of that many classes."""
        return self

    def batch(self, rows: Tensor) -> Tensor:
        return as_float(self.read(rows))

    def resized(self, images: Tensor) -> Tensor:
        fits = self.preprocessing.size in (None, tuple(images.shape[-2:]))
        return images if fits else self.preprocessing.resize(as_float(images))

    def fitted(self, preprocessing: Preprocessing) -> Self:
        """The same set, read as `preprocessing` asks."""
        fitted = copy.copy(self)
        fitted.preprocessing = preprocessing
        return fitted

    def for_model(self, wanted: Preprocessing) -> Self:
        """The same set, as a model takes it. A model that has no size leaves the set's own."""
        return self.fitted(wanted if wanted.size else replace(self.preprocessing, channels=wanted.channels))

    def order(self) -> Tensor:
        """The rows in playing order: as they are, or shuffled where each class is one unbroken run.

        Batch statistics fail on a batch of one class. Draws from the global generator.
        """
        runs, classes = len(self.labels.unique_consecutive()), len(self.labels.unique())
        sorted_by_class = 1 < runs == classes < len(self)
        return torch.randperm(len(self)) if sorted_by_class else torch.arange(len(self))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        label = int(self.labels[row])
        return self.batch(torch.tensor([row]))[0], label

    def __iter__(self) -> Iterator[tuple[Tensor, int]]:
        return (self[row] for row in range(len(self)))
