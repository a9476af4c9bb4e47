"""`dc` and `dsa`: the loop with the published recipes."""

import os
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from plugin_dc._loop import learn
from plugin_dc._published.options import Options
from plugin_dc._published.recipe import PublishedRecipe
from plugin_dc._published.settings import resolve_settings
from shiftplug import ClassImages, CondensedSet, Run, provide
from shiftplug.toolkit import check_options, denormalize, network_factory, seeded


def dc(data: ClassImages, *, ipc: int, run: Run, **options: Any) -> CondensedSet:
    """Learn `ipc` images a class whose gradients match the real images', on many fresh networks."""
    checked = check_options(Options, options)
    data, fresh = data.to(run.device), network_factory(checked.arch, data.shape, len(data))
    network = fresh().to(run.device)
    settings = resolve_settings(checked, data, ipc, network, run)
    recipe = PublishedRecipe(data, fresh, network, checked, settings, run)

    # Everything below is in normalised pixel space, and is never clamped.
    with seeded(run.seed, 0):
        if checked.init == "noise":
            synthetic = torch.randn(len(data), ipc, *data.shape).to(run.device)
        else:
            synthetic = torch.stack([recipe.real(label, ipc) for label in range(len(data))])
    losses = learn(
        recipe,
        synthetic,
        torch.optim.SGD([synthetic], momentum=checked.image_momentum),
        checked.iterations,
        settings.outer,
        run,
    )

    images = denormalize(synthetic.flatten(0, 1), data.mean, data.std)
    labels = torch.arange(len(data)).repeat_interleave(ipc)
    record = {
        "options": asdict(settings),
        "speed_options": ["chunk", "compile", "batched", "cuda_graphs"],
        "training": {"flip": settings.flip} | ({"augment": "dsa"} if checked.augment == "dsa" else {}),
        "loss": losses,
        "loss_iterations": checked.iterations,
    }
    return CondensedSet(images, labels, provenance=record)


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
