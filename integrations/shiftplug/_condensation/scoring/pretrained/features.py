"""A backbone's features of many images, and their cache on disk."""

import hashlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from shiftplug._condensation.run_backbones import RunBackbones
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import cache_folder
from shiftplug._core.fingerprints import code_fingerprint, key_digest
from shiftplug._core.random_state import seeded
from shiftplug._core.records import fingerprint
from shiftplug._core.runtime import Progress
from shiftplug._core.tensor_files import read_tensors, write_tensors
from shiftplug._data.image_set import ImageSet
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._models.backbones.backbone import Backbone

# Labelled images as a backbone reads them: through its own preprocessing, a few at a time.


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


FORMAT = "shiftplug.cached-features"
VERSION = 1

Advance = Callable[[int], None]  # is told how many more images are done


def counting(progress: Progress, total: int) -> Advance:
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        progress(done := done + count, total)

    return advance


def embedded(backbone: Backbone, images: BackboneImages, places: Tensor, advance: Advance) -> Tensor:
    """The features of the images at `places`, on the CPU. Nothing is cached."""
    found = []
    for piece in images.pieces(places):
        found.append(backbone.embed(piece).float())
        advance(len(piece))
    return torch.cat(found)


def read_entry(path: Path) -> Tensor | None:
    """None if it is not there, or is damaged."""
    with suppress(ShiftplugError), read_tensors(path, FORMAT, VERSION, ["sha256"]) as (tensors, fields):
        if fingerprint([tensors["features"]]) == fields["sha256"]:
            return tensors["features"]
    return None


class FeatureCache:
    """An entry is named by the backbone's weights, code and preprocessing, and by the pixels of its images."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone
        self.identity = [
            backbone.record["sha256"],
            backbone.record["preprocessing"],
            code_fingerprint(backbone),
            torch.__version__,
            backbone.device.type,
        ]
        self._kept: dict[BackboneImages, Tensor] = {}
        self._writable = True

    def features(self, images: BackboneImages, advance: Advance) -> Tensor:
        """A row for each image."""
        if images in self._kept:
            advance(len(images))
            return self._kept[images]
        entries = zip(images.entries, images.entry_hashes, strict=True)
        return self._kept.setdefault(images, torch.cat([self._entry(images, *entry, advance) for entry in entries]))

    def _entry(self, images: BackboneImages, places: Tensor, content: str, advance: Advance) -> Tensor:
        key = key_digest([self.identity, content])
        path = cache_folder() / "features" / f"{key[:32]}.safetensors"
        features = read_entry(path)
        if features is not None and features.shape == (len(places), self.backbone.width):
            advance(len(places))
            return features
        features = embedded(self.backbone, images, places, advance)
        try:
            if self._writable:
                fields = {"sha256": fingerprint([features])}
                write_tensors(path, FORMAT, VERSION, {"features": features}, fields, private=True)
        except (ShiftplugError, OSError) as error:
            self._writable = False
            warnings.warn(f"features are not cached, so the next run computes them again: {error}", stacklevel=1)
        return features
