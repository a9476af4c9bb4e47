"""The condensation loop: the paper's Algorithm 1."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from plugin_dc._matching import default_chunk, image_gradient
from plugin_dc._options import Options, schedule
from shiftplug import ClassImages, CondensedSet, Run, ShiftplugError, provide
from shiftplug.toolkit import build_network, check_options, denormalize, normalize, seeded, train_epoch


def dc(data: ClassImages, *, ipc: int, run: Run, **options: Any) -> CondensedSet:
    """Learn `ipc` images a class whose gradients match the real images', on many fresh networks."""
    o = check_options(Options, options)
    outer, inner = schedule(ipc)
    outer, inner = o.outer or outer, inner if o.inner is None else o.inner
    chunk = o.chunk or default_chunk(data.shape, run.device)
    data, classes = data.to(run.device), range(len(data))
    if len(data) < 2:
        raise ShiftplugError(f"dc needs two classes or more; the data has only {data.classes[0]!r}")

    def real(label: int, count: int) -> Tensor:
        return normalize(data.sample(label, count), data.mean, data.std)

    # Everything below is in normalised pixel space, and is never clamped.
    with seeded(run.seed, 0):
        if o.init == "noise":
            synthetic = torch.randn(len(data), ipc, *data.shape).to(run.device)
        else:
            synthetic = torch.stack([real(label, ipc) for label in classes])
    labels = torch.arange(len(data), device=run.device).repeat_interleave(ipc)
    image_sgd = torch.optim.SGD([synthetic], lr=o.image_lr, momentum=o.image_momentum)

    for iteration in range(o.iterations):
        with seeded(run.seed, 1, iteration):
            network = build_network("convnet", data.shape, len(data)).to(run.device)
            network_sgd = torch.optim.SGD(network.parameters(), lr=o.network_lr, momentum=o.network_momentum)
            for step in range(outer):
                batches = (real(label, o.real_batch) for label in classes)
                loss, synthetic.grad = image_gradient(network, batches, synthetic, chunk)
                image_sgd.step()
                if not (loss.isfinite() and synthetic.isfinite().all()):
                    raise ShiftplugError(
                        f"dc diverged at iteration {iteration + 1}, step {step + 1}; lower image_lr or network_lr"
                    )
                for _ in range(inner if step < outer - 1 else 0):
                    train_epoch(network, network_sgd, synthetic.flatten(0, 1), labels)
                run.progress(iteration * outer + step + 1, o.iterations * outer)

    images = denormalize(synthetic.flatten(0, 1), data.mean, data.std)
    return CondensedSet(images, labels, provenance={"options": {"outer": outer, "inner": inner, "chunk": chunk}})


def condense(
    data: Any,
    *,
    ipc: int,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> CondensedSet:
    """`shiftplug.provide("dc", ...)` without the registry. `data` is any Dataset, or `(images, labels)`."""
    values = asdict(check_options(Options, options))
    return provide(dc, data, ipc=ipc, seed=seed, device=device, progress=progress, **values)
