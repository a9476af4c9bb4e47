"""Providers that choose real images. All but `random` consult a ConvNet that was trained on all the data."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from shiftplug._condensation.class_images import ClassImages
from shiftplug._condensation.moments import normalize
from shiftplug._condensation.networks.backprop import Backprop
from shiftplug._condensation.networks.full_training import cached_convnet, steps_on_all
from shiftplug._condensation.provide import Run
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._data.disk_array import DiskArray, in_pieces, piece_rows, store_rows

Features = Tensor | DiskArray  # a row for each image of a class


def random(data: ClassImages, *, ipc: int, run: Run) -> CondensedSet:
    """`ipc` images of each class, at random."""
    images = torch.cat([data.sample(label, ipc) for label in range(len(data))])
    run.progress(1, 1)
    return CondensedSet(images, torch.arange(len(data)).repeat_interleave(ipc))


def herding(data: ClassImages, *, ipc: int, run: Run, epochs: int) -> CondensedSet:
    return _choose(data, run, epochs, lambda features, _: herd(features(), ipc))


def k_center(data: ClassImages, *, ipc: int, run: Run, epochs: int) -> CondensedSet:
    return _choose(data, run, epochs, lambda features, _: farthest_first(features(), ipc))


def forgetting(data: ClassImages, *, ipc: int, run: Run, epochs: int) -> CondensedSet:
    return _choose(data, run, epochs, lambda _, forgotten: most_forgotten(forgotten, ipc))


def herd(features: Features, ipc: int) -> Tensor:
    """The k-th is the nearest to k * mean - the sum of those before it."""
    mean, chosen = _mean(features), torch.zeros(0, dtype=torch.long)
    for k in range(1, ipc + 1):
        distances = _distances(features, k * mean - features[chosen].sum(0))
        chosen = torch.cat([chosen, distances.index_fill(0, chosen, torch.inf).argmin()[None]])
    return chosen


def farthest_first(features: Features, ipc: int) -> Tensor:
    """The nearest to the mean, then always the farthest from those chosen."""
    chosen, nearest = _distances(features, _mean(features)).argmin()[None], torch.tensor(torch.inf)
    for _ in range(1, ipc):
        nearest = nearest.minimum(_distances(features, features[chosen[-1:]]))
        chosen = torch.cat([chosen, nearest.index_fill(0, chosen, -1).argmax()[None]])
    return chosen


def most_forgotten(forgotten: Tensor, ipc: int) -> Tensor:
    """Ties, of which a short training has many, are broken at random."""
    if forgotten.count_nonzero() < ipc:
        warnings.warn("too few images were forgotten, so some are chosen at random; raise epochs", stacklevel=1)
    shuffled = torch.randperm(len(forgotten))
    return shuffled[forgotten[shuffled].argsort(descending=True, stable=True)[:ipc]]


def _mean(features: Features) -> Tensor:
    return torch.stack([piece.sum(0) for piece in in_pieces(features)]).sum(0) / len(features)


def _distances(features: Features, point: Tensor) -> Tensor:
    return torch.cat([(piece - point).norm(dim=1) for piece in in_pieces(features)])


def _features(network: nn.Sequential, data: ClassImages, label: int) -> Features:
    """What the network's last layer is given."""
    pieces = torch.arange(data.counts[label]).split(piece_rows(data.shape))
    batches = (normalize(data.images(label, rows), data.mean, data.std) for rows in pieces)
    return store_rows((Backprop().features(network, batch).cpu() for batch in batches), data.counts[label])


def _choose(
    data: ClassImages, run: Run, epochs: int, pick: Callable[[Callable[[], Features], Tensor], Tensor]
) -> CondensedSet:
    """`pick` gives a class's rows, from a function for their features and from how often each was forgotten."""
    data = data.to(run.device)
    steps = steps_on_all(data, epochs)
    total = steps + len(data)
    run.restore()  # every process must look, even one that will find the network in its cache
    network, forgotten = cached_convnet(data, epochs, run.seed, run.device, lambda n, _: run.progress(n, total), run)
    images = []
    for label, counts in enumerate(forgotten.split(data.counts)):
        images.append(data.images(label, pick(partial(_features, network, data, label), counts)))
        run.progress(steps + label + 1, total)
    return CondensedSet(torch.cat(images), torch.arange(len(data)).repeat_interleave(len(images[0])))
