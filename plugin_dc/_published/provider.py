"""`dc` and `dsa`: the loop with the published recipes."""

import os
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from plugin_dc._loop import learn
from plugin_dc._published.options import Options
from plugin_dc._published.recipe import PublishedRecipe, resolve_settings
from plugin_dc._real_data import check_classes
from shiftplug import ClassImages, CondensedSet, Run, provide
from shiftplug.toolkit import check_options, denormalize, network_factory, seeded


def dc(data: ClassImages, *, ipc: int, run: Run, **options: Any) -> CondensedSet:
    """Learn `ipc` images a class whose gradients match the real images', on many fresh networks."""
    checked = check_options(Options, options)
    check_classes(data)
    run.if_out_of_memory("lower chunk or real_batch, or choose a smaller arch")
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
        "speed_options": ["chunk", "compile", "batched"],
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
    keep_small_classes: bool = False,
    **options: Any,
) -> CondensedSet:
    """Gradient matching (Zhao, Mopuri and Bilen, ICLR 2021). It is `shiftplug.provide("dc", ...)` without the registry.

    Args:
        data: Any Dataset of images and labels, or `(images, labels)` as arrays.
        ipc: Images per class in the result.
        seed: The same seed gives the same set.
        device: Where to work. Left out, a CUDA GPU if there is one.
        progress: Called with the steps done and the steps in all.
        checkpoint: A file for unfinished work. The same call continues from it, and deletes it at the end.
        keep_small_classes: A class with fewer than `ipc` images keeps all its real ones. Left out, it is refused.
        **options: Those of `dc`, such as `arch` and `iterations`. An unknown one is refused, with the valid names.

    Returns:
        A `CondensedSet` of (classes * ipc, C, H, W) synthetic images.

    Example:
        >>> condense(train, ipc=1, iterations=2, arch="mlp")
        CondensedSet(3 images of 3x8x8 in 3 classes)
    """
    return provide(
        dc,
        data,
        ipc=ipc,
        seed=seed,
        device=device,
        progress=progress,
        checkpoint=checkpoint,
        keep_small_classes=keep_small_classes,
        **vars(check_options(Options, options)),
    )
