"""`dc-pretrained`: the loop, on a linear head over frozen backbones.

The idea is that of Linear Gradient Matching (Cazenavette, Torralba and Sitzmann, 2025).
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plugin_dc._loop import learn
from plugin_dc._pretrained.options import PretrainedOptions, iterations_for
from plugin_dc._pretrained.real_images import RealImages
from plugin_dc._pretrained.recipe import NaturalSGD, PretrainedRecipe
from plugin_dc._pretrained.views import pixel_centres, warp
from plugin_dc._real_data import check_classes
from shiftplug import ClassImages, CondensedSet, Run
from shiftplug.toolkit import Backbone, central_rows, check_options, denormalize, herded_rows, normalize

_MIN_RATIO = 0.8  # of the mosaics' accuracy to the central images'; it is lower where a shape fills its image
_TOLERANCE = 0.02  # for black or white, as a share of an image's range
_TILE_ZOOM = 0.75  # so a tile shows the middle two thirds of its image
_SEAM = 0.07  # of a side, over which two tiles fade into each other


def first_images(real: RealImages, ipc: int, init: str, seed: int) -> Tensor:
    """(classes, ipc, C, H, W), on the [0, 1] scale."""
    classes = [(own, [each[own] for each in real.features]) for own in torch.arange(len(real.rows)).split(real.counts)]
    central = torch.stack([real.images(own[central_rows(features, ipc, seed=seed)]) for own, features in classes])
    if init == "central" or (init == "auto" and ipc > 1):  # several whole images already show a class's variety
        return central
    mosaics = central.clone()
    for label, (own, features) in enumerate(classes):
        if len(own) >= 4 * ipc:
            fours = own[herded_rows(features, 4 * ipc)].split(4)
            mosaics[label] = torch.stack([mosaic(real.images(four)) for four in fours])
    if init == "auto" and nearest_accuracy(mosaics[:, 0], real) < _MIN_RATIO * nearest_accuracy(central[:, 0], real):
        return central
    return mosaics


def nearest_accuracy(images: Tensor, real: RealImages) -> float:
    """The share of real images that are nearest to their own class's image, as a mean over classes."""
    similarity = sum(
        F.normalize(features) @ F.normalize(backbone.embed(images).float()).T
        for backbone, features in zip(real.backbones, real.features, strict=True)
    )
    right = (torch.as_tensor(similarity).argmax(1) == real.labels).float()
    return float(torch.stack([own.mean() for own in right.split(real.counts)]).mean())


def black_or_white(images: Tensor) -> Tensor:
    """Which pixels are, (..., 1, H, W). They are paper, ink or padding, on which any texture is foreign to the data."""
    margin = _TOLERANCE * (images.amax((-3, -2, -1), keepdim=True) - images.amin((-3, -2, -1), keepdim=True))
    return (images <= margin).all(-3, keepdim=True) | (images >= 1 - margin).all(-3, keepdim=True)


def mosaic(four: Tensor) -> Tensor:
    """The middles of four images (4, C, H, W), two by two. They get one mean colour, so that the seams are no edges."""
    four = four + ~black_or_white(four) * (four.mean((0, 2, 3), keepdim=True) - four.mean((2, 3), keepdim=True))
    centres = torch.tensor(list(itertools.product((-0.5, 0.5), repeat=2)))  # an image spans -1 to 1
    tiles = warp(four, torch.stack([torch.ones(4, 2), -centres], dim=2) / _TILE_ZOOM)
    down, across = (
        (0.5 + centres[:, axis, None] * pixel_centres(side) / _SEAM).clamp(0, 1)
        for axis, side in enumerate(four.shape[2:])
    )
    return torch.einsum("nchw,nh,nw->chw", tiles, down, across).clamp(0, 1)


def dc_pretrained(
    data: ClassImages, *, ipc: int, run: Run, backbone: Sequence[Backbone], **options: Any
) -> CondensedSet:
    """Learn `ipc` images a class on which a linear head over each backbone has the real images' gradients."""
    checked = check_options(PretrainedOptions, options)
    check_classes(data)
    for each in backbone:
        each.require_gradients("dc-pretrained", "central")
    run.if_out_of_memory("lower real_images or backbone_size, or choose a smaller backbone")
    iterations = iterations_for(ipc, len(backbone)) if checked.iterations is None else checked.iterations

    real = RealImages(data, backbone, max(checked.real_images, ipc), checked.view_images, run)
    real.read(later_steps=iterations)
    first = torch.zeros(len(data), ipc, *data.shape)
    if run.restore() > len(real.steps):
        run.restore(first=first)
    else:  # k-means may vary by machine
        first = run.total(first_images(real, ipc, checked.init, run.seed) if 0 in run.share(1) else first)
    synthetic = normalize(first.flatten(0, 1), data.mean, data.std).view_as(first).to(run.device)

    bounds = normalize(torch.arange(2.0).view(2, 1, 1, 1).expand(-1, data.shape[0], 1, 1), data.mean, data.std)
    prior = (~black_or_white(first)).float(), real.colours(), real.contrast(), bounds
    sgd = NaturalSGD(synthetic, *(each.to(run.device) for each in prior))
    recipe, kept = PretrainedRecipe(real, checked, iterations, run), real.state | {"first": first}
    losses = learn(recipe, synthetic, sgd, iterations, 1, run, earlier_steps=len(real.steps), earlier_state=kept)

    images = real.as_stored(denormalize(synthetic.flatten(0, 1), data.mean, data.std).cpu())
    labels = torch.arange(len(data)).repeat_interleave(ipc)
    record = {"options": {"iterations": iterations}, "loss": losses, "loss_iterations": iterations}
    return CondensedSet(images, labels, provenance=record)
