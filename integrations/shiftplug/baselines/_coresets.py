"""Providers that choose real images."""

import torch

from shiftplug._provider import Run
from shiftplug.data._by_class import ClassImages
from shiftplug.data._condensed import CondensedSet


def random(data: ClassImages, *, ipc: int, run: Run) -> CondensedSet:
    """`ipc` images of each class, at random."""
    images = torch.cat([data.sample(label, ipc) for label in range(len(data))])
    run.progress(1, 1)
    return CondensedSet(images, torch.arange(len(data)).repeat_interleave(ipc))
