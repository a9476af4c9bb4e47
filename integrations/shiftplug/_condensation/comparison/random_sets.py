"""The sets that the provider `random` gives, from reading only the images that are drawn."""

from time import perf_counter

import torch

from shiftplug._condensation.comparison.providers import RANDOM
from shiftplug._condensation.provide import describe_selection
from shiftplug._condensation.scoring.pretrained.features import BackboneImages
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._core.provenance import MADE_FROM
from shiftplug._core.random_state import new_generator
from shiftplug._data.image_set import Moments, as_float
from shiftplug._data.layouts.holdout import image_hashes


def random_set(train: BackboneImages, ipc: int, seed: int, moments: Moments) -> CondensedSet:
    """A class with fewer than `ipc` images keeps them all."""
    started, generator = perf_counter(), new_generator(seed, 1)
    classes = torch.arange(len(train)).split(train.labels.unique(return_counts=True)[1].tolist())
    rows = [torch.randperm(len(own), generator=generator)[:ipc] for own in classes]
    rows = [drawn if len(drawn) == ipc else drawn.sort().values for drawn in rows]
    places = torch.cat([own[drawn] for own, drawn in zip(classes, rows, strict=True)])
    numbered = torch.repeat_interleave(torch.tensor([len(drawn) for drawn in rows]))
    images = torch.cat([as_float(piece) for piece in train.pieces(places)])
    record = {
        "provider": RANDOM,
        "ipc": ipc,
        "options": {},
        "seed": seed,
        "data": train.source.origin | {"images": len(train), "sha256": train.sha256},
        "selected": describe_selection(train.source, numbered, [drawn.tolist() for drawn in rows]),
        MADE_FROM: " ".join(sorted(set(image_hashes(train.source)))),
        "seconds": round(perf_counter() - started, 3),
    }
    return CondensedSet(images, train.labels[places], train.classes, mean=moments[0], std=moments[1], provenance=record)
