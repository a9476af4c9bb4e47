"""`dc` and `dsa`: the loop with the published recipes."""

import os
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, Literal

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
    keep_small_classes: bool = False,
    arch: str | Callable[..., Any] = "convnet",
    iterations: int = 1000,
    outer: int | None = None,
    inner: int | None = None,
    real_batch: int = 256,
    init: Literal["noise", "real"] = "noise",
    augment: Literal["none", "dsa"] = "none",
    flip: bool | None = None,
    image_lr: float | None = None,
    image_momentum: float = 0.5,
    network_lr: float = 0.01,
    network_momentum: float = 0.5,
    chunk: int | None = None,
    compile: bool | None = None,
    batched: bool | None = None,
    amp: bool = False,
    cuda_graphs: bool = False,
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
        arch: One of the paper's networks, timm:NAME or FILE.py:FACTORY.
        iterations: Freshly initialised networks to match on.
        outer: Image steps on each network; left out, ipc chooses.
        inner: Epochs of network training between them; left out, ipc chooses.
        real_batch: Real images of a class in each gradient.
        init: What the synthetic images start as.
        augment: How real and synthetic images are augmented, alike.
        flip: Let dsa mirror images; left out, unless the classes are called 0 to 9.
        image_lr: SGD's rate for the images; left out, 0.1, or 0.01 for mlp.
        image_momentum: SGD's momentum for the images.
        network_lr: SGD's rate for the network.
        network_momentum: 0.5 at publication; 0 in the authors' later code.
        chunk: Real images in one pass; left out, what fits the CPU's cache or the GPU.
        compile: Use torch.compile; left out, if the run is long enough to gain.
        batched: Match several classes in one pass; left out, on a GPU.
        amp: Take real gradients and train in bfloat16.
        cuda_graphs: Replay the batched pass as a CUDA graph.
        **options: Any other keyword is refused, with the valid names.

    Returns:
        A `CondensedSet` of (classes * ipc, C, H, W) synthetic images.

    Example:
        >>> condense(train, ipc=1, iterations=2, arch="mlp")
        CondensedSet(3 images of 3x8x8 in 3 classes)
    """
    given = {name: value for name, value in locals().items() if name in Options.__dataclass_fields__}
    values = vars(check_options(Options, given | options))
    return provide(
        dc,
        data,
        ipc=ipc,
        seed=seed,
        device=device,
        progress=progress,
        checkpoint=checkpoint,
        keep_small_classes=keep_small_classes,
        **values,
    )
