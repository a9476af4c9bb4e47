"""A backbone's features of many images, and their cache on disk."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from shiftplug._condensation.scoring.pretrained.images import BackboneImages
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import cache_folder
from shiftplug._core.fingerprints import code_fingerprint, key_digest
from shiftplug._core.records import fingerprint
from shiftplug._core.runtime import Progress
from shiftplug._core.tensor_files import read_tensors, write_tensors
from shiftplug._models.backbones.backbone import Backbone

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
