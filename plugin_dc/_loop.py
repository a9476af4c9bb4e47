"""The condensation loop: the paper's Algorithm 1."""

import os
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from plugin_dc._options import Options
from plugin_dc._settings import settle
from plugin_dc._steps import Steps
from shiftplug import ClassImages, CondensedSet, Run, ShiftplugError, provide
from shiftplug.toolkit import check_options, denormalize, network_factory, seeded

_LOSSES = 1000  # that a set records; a longer run's iterations are averaged in groups


def dc(data: ClassImages, *, ipc: int, run: Run, **options: Any) -> CondensedSet:
    """Learn `ipc` images a class whose gradients match the real images', on many fresh networks."""
    o = check_options(Options, options)
    data, fresh = data.to(run.device), network_factory(o.arch, data.shape, len(data))
    network = fresh().to(run.device)
    s = settle(o, data, ipc, network, run)
    steps = Steps(data, network, o, s, run)

    # Everything below is in normalised pixel space, and is never clamped.
    with seeded(run.seed, 0):
        if o.init == "noise":
            synthetic = torch.randn(len(data), ipc, *data.shape).to(run.device)
        else:
            synthetic = torch.stack([steps.real(label, ipc) for label in range(len(data))])
    image_sgd = torch.optim.SGD([synthetic], lr=s.image_lr, momentum=o.image_momentum)
    losses = torch.zeros(min(o.iterations, _LOSSES), 2, dtype=torch.float64)  # a sum and a count
    lasting: dict[str, Any] = {"images": synthetic, "image_sgd": image_sgd, "losses": losses}
    done, total = run.restore(**lasting), o.iterations * s.outer

    for iteration in range(done // s.outer, o.iterations):
        with seeded(run.seed, 1, iteration, device=run.device):
            network = fresh().to(run.device)
            network_sgd = torch.optim.SGD(network.parameters(), lr=o.network_lr, momentum=o.network_momentum)
            passing: dict[str, Any] = {"network": network, "network_sgd": network_sgd, **_generators(run.device)}
            if done % s.outer:  # it stopped within this iteration
                run.restore(**passing)
            for step in range(done % s.outer + 1, s.outer + 1):
                loss, synthetic.grad = steps.match(network, synthetic)
                image_sgd.step()
                if step < s.outer:
                    steps.train(network, network_sgd, synthetic)
                _check_finite([loss, synthetic, *network.parameters()], iteration + 1, step, run)
                losses[iteration * len(losses) // o.iterations] += torch.tensor([float(loss), len(data)])
                done += 1
                run.keep(done, **lasting, **(passing if step < s.outer else {}))
                run.progress(done, total)

    images = denormalize(synthetic.flatten(0, 1), data.mean, data.std)
    record = {"options": asdict(s), "loss": [round(float(summed / count), 3) for summed, count in losses]}
    return CondensedSet(images, torch.arange(len(data)).repeat_interleave(ipc), provenance=record)


def _generators(device: torch.device) -> dict[str, torch.Generator]:
    gpu = {"gpu_random": torch.cuda.default_generators[device.index or 0]} if device.type == "cuda" else {}
    return {"random": torch.default_generator} | gpu


def _check_finite(tensors: list[Tensor], iteration: int, step: int, run: Run) -> None:
    if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
        kept = f"; {run.checkpoint} has the last good state" if run.checkpoint and iteration + step > 2 else ""
        raise ShiftplugError(f"dc diverged at iteration {iteration}, step {step}; lower image_lr or network_lr{kept}")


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
