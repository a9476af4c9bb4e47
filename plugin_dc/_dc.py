"""`dc` and `dsa`: the loop with the published recipes."""

import os
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from plugin_dc._loop import learn
from plugin_dc._options import Options
from plugin_dc._settings import settle
from plugin_dc._steps import Steps
from shiftplug import ClassImages, CondensedSet, Run, provide
from shiftplug.toolkit import check_options, denormalize, network_factory, seeded


def dc(data: ClassImages, *, ipc: int, run: Run, **options: Any) -> CondensedSet:
    """Learn `ipc` images a class whose gradients match the real images', on many fresh networks."""
    o = check_options(Options, options)
    data, fresh = data.to(run.device), network_factory(o.arch, data.shape, len(data))
    network = fresh().to(run.device)
    s = settle(o, data, ipc, network, run)
    steps = Steps(data, fresh, network, o, s, run)

    # Everything below is in normalised pixel space, and is never clamped.
    with seeded(run.seed, 0):
        if o.init == "noise":
            synthetic = torch.randn(len(data), ipc, *data.shape).to(run.device)
        else:
            synthetic = torch.stack([steps.real(label, ipc) for label in range(len(data))])
    losses = learn(
        steps, synthetic, torch.optim.SGD([synthetic], momentum=o.image_momentum), o.iterations, s.outer, run
    )

    images = denormalize(synthetic.flatten(0, 1), data.mean, data.std)
    labels = torch.arange(len(data)).repeat_interleave(ipc)
    return CondensedSet(images, labels, provenance={"options": asdict(s), "loss": losses})


def condense(
    data: Any,
    *,
    ipc: int,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: Callable[[int, int], None] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    **options: Any,
) -> CondensedSet:
    """`shiftplug.provide("dc", ...)` without the registry. `data` is any Dataset, or `(images, labels)`."""
    values = vars(check_options(Options, options))
    return provide(dc, data, ipc=ipc, seed=seed, device=device, progress=progress, checkpoint=checkpoint, **values)
