"""A backbone's features of many images, which are computed once."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from shiftplug._condensation.run_backbones import RunBackbones
from shiftplug._condensation.scoring.run import Advance, counting
from shiftplug._core.cache import TensorCache
from shiftplug._core.fingerprints import code_fingerprint
from shiftplug._core.random_state import seeded
from shiftplug._core.records import fingerprint
from shiftplug._core.runtime import ProgressBar
from shiftplug._data.image_set import ImageSet, as_float
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._models.backbone import Backbone

_ENTRY_ROWS = 256  # images share an entry of the cache, so an interruption loses no more than this


def read_for(backbones: Sequence[Backbone], data: ImageSet) -> ImageSet:
    """`data` as a provider with these backbones reads it, from its full resolution whatever size it was loaded at."""
    if any(backbone.preprocessing.size for backbone in backbones):
        data = data.with_preprocessing(Preprocessing())
        data.origin = data.origin.copy()
        data.origin.pop("size", None)
    return RunBackbones(list(backbones), managed=True).reading(data)


class BackboneImages:
    """The images of `data` as the backbones read them, one class after another. None is kept in memory."""

    def __init__(self, data: ImageSet, backbones: Sequence[Backbone]) -> None:
        with seeded(0):  # a user's Dataset may draw random numbers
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

    def embed(self, backbone: Backbone, places: Tensor, advance: Advance) -> Tensor:
        """The features of the images at `places`, on the CPU. Nothing is cached."""
        found = []
        for piece in self.pieces(places):
            found.append(backbone.embed(piece).float())
            advance(len(piece))
        return torch.cat(found)

    @cached_property
    def hashes(self) -> tuple[str, list[str]]:
        """Of all the pixels, and of those of each of `entries`. It reads every image, and refuses a damaged one."""
        whole, each = hashlib.sha256(), []
        for places in self.entries:
            entry = hashlib.sha256()
            for piece in self.pieces(places):
                content = piece.contiguous().view(-1).view(torch.uint8).numpy().data
                whole.update(content)
                entry.update(content)
            each.append(f"{entry.hexdigest()} {piece.dtype} {list(piece.shape[1:])}")
        return whole.hexdigest(), each


class FeatureCache:
    """An entry is named by the backbone's weights, code and preprocessing, and by the pixels of its images."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone, self._disk = backbone, TensorCache("features")
        weights = [backbone.record["sha256"], backbone.record["preprocessing"]]
        self.identity = [weights, code_fingerprint(backbone), torch.__version__, backbone.device.type]
        self._in_memory: dict[BackboneImages, Tensor] = {}
        self._known: dict[BackboneImages, KnownFeatures] = {}

    def get(self, images: BackboneImages, advance: Advance) -> Tensor:
        """A row for each image."""
        if images in self._in_memory:
            advance(len(images))
            return self._in_memory[images]
        found = []
        for places, pixels in zip(images.entries, images.hashes[1], strict=True):
            if (entry := self._disk.find(key := [self.identity, pixels])) is None:
                self._disk.keep(key, entry := {"features": images.embed(self.backbone, places, advance)})
            else:
                advance(len(places))
            found.append(entry["features"])
        return self._in_memory.setdefault(images, torch.cat(found))

    def known(self, images: BackboneImages, bar: ProgressBar) -> Backbone:
        """The backbone, for a provider that would otherwise compute the features of `images` again."""
        if images not in self._known:
            with bar(f"Reading the features of {self.backbone.name}") as progress:
                features = self.get(images, counting(progress, len(images)))
                self._known[images] = KnownFeatures(self.backbone, images, features)
        return self._known[images]


class KnownFeatures(Backbone):
    """`backbone`, whose `embed` looks up any of `images` by its pixels. `features` has a row for each of them."""

    def __init__(self, backbone: Backbone, images: BackboneImages, features: Tensor) -> None:
        vars(self).update(vars(backbone))  # the network is shared
        keys = (key for places in images.entries for piece in images.pieces(places) for key in _keys(piece))
        self._rows, self._features = {key: row for row, key in enumerate(keys)}, features

    def embed(self, images: Tensor) -> Tensor:
        parts = images.split(self.batch_size(images.shape[2:]))
        rows = torch.tensor([self._rows.get(key, -1) for part in parts for key in _keys(part)], dtype=torch.long)
        found, new = self._features[rows], (rows < 0).nonzero()[:, 0]
        if len(new):
            found[new] = super().embed(images if len(new) == len(rows) else images[new]).cpu().float()
        return found.to(images.device)


def _keys(images: Tensor) -> list[tuple[str, torch.Size]]:
    """Pixels count to 16 bits, since devices may round the division of a byte by 255 differently."""
    levels = as_float(images.cpu()).mul(255 * 2**8).round()
    return [(fingerprint([image]), image.shape) for image in levels]
