"""What the synthetic images start as."""

import itertools

import torch
from torch import Tensor

from plugin_dc._pretrained.options import PretrainedOptions
from plugin_dc._pretrained.real_images import RealImages
from plugin_dc._pretrained.target import Target
from plugin_dc._pretrained.warps import warp
from shiftplug.toolkit import central_rows, herded_rows

_TILE_ZOOM = 0.75  # so a tile shows the middle two thirds of its image
_SEAM = 0.07  # of a side, over which two tiles fade into each other


def first_images(real: RealImages, ipc: int, options: PretrainedOptions, seed: int) -> Tensor:
    """(classes, ipc, C, H, W), on the [0, 1] scale."""
    central, mosaics = [], []
    for places in torch.arange(len(real.rows)).split(real.counts):
        features = [each[places] for each in real.features]
        central.append(real.images(places[central_rows(features, ipc, seed=seed)]))
        if len(places) < 4 * ipc:
            mosaics.append(central[-1])
        else:
            mosaics.append(
                torch.stack([mosaic(real.images(four)) for four in places[herded_rows(features, 4 * ipc)].split(4)])
            )
    return torch.stack(mosaics if options.init == "mosaic" else central)


def mosaic(four: Tensor) -> Tensor:
    """The middles of four images (4, C, H, W), two by two. They get one mean colour, so that the seams are no edges."""
    four = four - four.mean((2, 3), keepdim=True) + four.mean((0, 2, 3), keepdim=True)
    centres = torch.tensor(list(itertools.product((-0.5, 0.5), repeat=2)))  # an image spans -1 to 1
    tiles = warp(four, torch.stack([torch.ones(4, 2), -centres], dim=2) / _TILE_ZOOM)
    down, across = (
        (0.5 + centres[:, axis, None] * (2 * torch.arange(side) + 1 - side) / side / _SEAM).clamp(0, 1)
        for axis, side in enumerate(four.shape[2:])
    )
    return torch.einsum("nchw,nh,nw->chw", tiles, down, across).clamp(0, 1)
