"""The real images as a provider sees them."""

import copy
from typing import Self

import torch
from torch import Tensor

from shiftplug._records import fingerprint
from shiftplug.data._sets import as_float, channel_moments
from shiftplug.data._wrap import Data, as_image_set


class ClassImages:
    """Real images, class by class. Classes are numbered from 0, and none is empty.

    `classes` and `counts` give each one's name and size; `shape` is an image's (C, H, W); `mean` and `std` are
    each channel's over all images. Images are stored as they came, so bytes take a byte a pixel.
    """

    def __init__(self, data: Data) -> None:
        source = as_image_set(data)
        labels = source.labels.unique()
        self._images = [source.read((source.labels == label).nonzero()[:, 0]) for label in labels]
        self.classes = [source.classes[label] for label in labels]
        self.counts = [len(images) for images in self._images]
        channels, height, width = self._images[0].shape[1:]
        self.shape = (channels, height, width)
        self.mean, self.std = channel_moments(self._images)
        self.sha256 = fingerprint(self._images)

    def __len__(self) -> int:
        return len(self.classes)

    def images(self, label: int, rows: Tensor | None = None) -> Tensor:
        """A class's images, or those of `rows`, as float NCHW on the [0, 1] scale."""
        return as_float(self._images[label][torch.arange(self.counts[label]) if rows is None else rows])

    def sample(self, label: int, count: int) -> Tensor:
        """`count` different images of a class, or all that it has, drawn with the global generator."""
        return self.images(label, torch.randperm(self.counts[label])[:count])

    def to(self, device: torch.device) -> Self:
        """The same images, kept on `device`."""
        moved = copy.copy(self)
        moved._images = [images.to(device) for images in self._images]
        return moved
