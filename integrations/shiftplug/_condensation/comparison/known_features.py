"""Hands the real images' features to the providers, so that none computes them again."""

import torch
from torch import Tensor

from shiftplug._condensation.scoring.pretrained.features import BackboneImages
from shiftplug._core.records import fingerprint
from shiftplug._data.image_set import as_float
from shiftplug._models.backbones.backbone import Backbone


def _keys(images: Tensor) -> list[tuple[str, torch.Size]]:
    """Pixels count to 16 bits, since devices may round the division of a byte by 255 differently."""
    levels = as_float(images.cpu()).mul(255 * 2**8).round()
    return [(fingerprint([image]), image.shape) for image in levels]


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
