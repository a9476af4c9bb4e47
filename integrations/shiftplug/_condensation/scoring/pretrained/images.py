"""Labelled images as a backbone reads them: through its own preprocessing, a few at a time."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from shiftplug._condensation.run_backbones import RunBackbones
from shiftplug._core.random_state import seeded
from shiftplug._data.image_set import ImageSet
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._models.backbones.backbone import Backbone

_ENTRY_ROWS = 256  # share an entry of the cache, so an interruption loses no more than this


def read_for(backbones: Sequence[Backbone], data: ImageSet) -> ImageSet:
    """`data` as a provider with these backbones reads it, from its full resolution whatever size it was loaded at."""
    if any(backbone.preprocessing.size for backbone in backbones):
        data = data.with_preprocessing(Preprocessing())
        data.origin = data.origin.copy()
        data.origin.pop("size", None)
    return RunBackbones(list(backbones), managed=True).reading(data)


class BackboneImages:
    """The images of `data`, one class after another. None is kept in memory."""

    def __init__(self, data: ImageSet, backbones: Sequence[Backbone], seed: int = 0) -> None:
        with seeded(seed, 0):  # a user's Dataset may draw random numbers
            self.source = read_for(backbones, data)
            self.sides = tuple(self.source.read(torch.tensor([0])).shape[2:])
        self.rows = data.labels.argsort(stable=True)
        self.labels, self.classes = data.labels[self.rows], data.classes
        self.entries = torch.arange(len(self.rows)).split(_ENTRY_ROWS)
        self._piece_rows = min(backbone.batch_size(self.sides) for backbone in backbones)

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, places: Tensor) -> Tensor:
        """Bytes or floats. A Dataset that draws random numbers gives the same images for the same `places`."""
        with seeded(0, int(places[0])):
            return self.source.read(self.rows[places])

    def pieces(self, places: Tensor) -> Iterator[Tensor]:
        return map(self.read, places.split(self._piece_rows))

    @cached_property
    def _hashes(self) -> tuple[str, list[str]]:
        whole, each = hashlib.sha256(), []
        for places in self.entries:
            entry = hashlib.sha256()
            for piece in self.pieces(places):
                content = piece.contiguous().view(-1).view(torch.uint8).numpy().data
                whole.update(content)
                entry.update(content)
            each.append(f"{entry.hexdigest()} {piece.dtype} {list(piece.shape[1:])}")
        return whole.hexdigest(), each

    @property
    def sha256(self) -> str:
        """Of the pixels. It reads every image, and so finds any that cannot be read."""
        return self._hashes[0]

    @property
    def entry_hashes(self) -> list[str]:
        """What identifies the content of each of `entries`."""
        return self._hashes[1]
