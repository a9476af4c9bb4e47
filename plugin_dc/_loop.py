"""The condensation loop: the paper's Algorithm 1, which every recipe runs on."""

import math
from collections.abc import Mapping
from itertools import accumulate
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from shiftplug import ClassImages, Run, ShiftplugError
from shiftplug.toolkit import Whitening, batch_norms, denormalize, global_generators, normalize, seeded

_MAX_RECORDED_LOSSES = 1000  # that a set records; a longer run's iterations are averaged in groups
_MAX_OVERSHOOT = 9.0  # how far outside [0, 1] a pixel may lie
_MAX_OVERSHOOT_STDS = 50  # and in the data's deviations, if that is less

_NORM_IMAGES = 16  # of each class, from which BatchNorm takes its statistics


class Recipe(Protocol):
    """What is done at each place in the loop. Synthetic images are (classes, ipc, C, H, W), and normalised."""

    data: ClassImages
    divergence_advice: str  # added to the error if matching diverges

    def begin(self, iteration: int) -> tuple[nn.Module, dict[str, Any]]:
        """This iteration's network, and by name whatever `train` will change."""

    def match(self, network: nn.Module, synthetic: Tensor) -> tuple[Tensor, Tensor]:
        """The loss summed over classes, and its gradient with respect to `synthetic`."""

    def learning_rate(self, progress: float) -> float:
        """The images' learning rate, when this share of the run is done."""

    def train(self, network: nn.Module, synthetic: Tensor) -> None:
        """What happens to the network between two steps of the images."""


def cosine_decay(first: float, progress: float) -> float:
    return first * (1 + math.cos(math.pi * progress)) / 2


def learn(
    recipe: Recipe,
    synthetic: Tensor,
    optimizer: torch.optim.Optimizer,
    iterations: int,
    outer: int,
    run: Run,
    *,
    earlier_steps: int = 0,
    earlier_state: Mapping[str, Tensor] | None = None,
    lasting_state: Mapping[str, Any] | None = None,
) -> list[float]:
    """Take `outer` steps of `synthetic` on each of `iterations` networks. Returns the losses, as means over classes.

    A provider that kept work of its own before the loop gives its steps, and what the checkpoint must go on holding.
    `lasting_state` is what the recipe itself carries from one iteration to the next.
    """
    losses = torch.zeros(min(iterations, _MAX_RECORDED_LOSSES), 2, dtype=torch.float64)  # a sum and a count
    run_state: dict[str, Any] = {"images": synthetic, "image_sgd": optimizer, "losses": losses, **(lasting_state or {})}
    done = run.restore(**run_state) - earlier_steps if run.restore() > earlier_steps else 0
    run_state |= earlier_state or {}
    total = iterations * outer

    for iteration in range(done // outer, iterations):
        with seeded(run.seed, 1, iteration, device=run.device):
            network, network_state = recipe.begin(iteration)
            network_state |= global_generators(run.device)
            if done % outer:  # it stopped within this iteration
                run.restore(**network_state)
            for step in range(done % outer + 1, outer + 1):
                loss, synthetic.grad = recipe.match(network, synthetic)
                optimizer.param_groups[0]["lr"] = recipe.learning_rate(done / total)
                optimizer.step()
                if step < outer:
                    recipe.train(network, synthetic)
                _check_finite(recipe, [loss, synthetic, *network.parameters()], iteration + 1, step, run)
                _check_range(recipe, synthetic, iteration + 1, run)
                losses[iteration * len(losses) // iterations] += torch.tensor([float(loss), len(synthetic)])
                done += 1
                run.keep(earlier_steps + done, **run_state, **(network_state if step < outer else {}))
                run.progress(earlier_steps + done, earlier_steps + total)
    return [round(float(summed / count), 3) for summed, count in losses]


def _check_range(recipe: Recipe, synthetic: Tensor, iteration: int, run: Run) -> None:
    data = recipe.data
    pixels = denormalize(synthetic.detach().flatten(0, 1), data.mean, data.std)
    low, high = float(pixels.min()), float(pixels.max())
    if max(-low, high - 1) >= min(_MAX_OVERSHOOT, _MAX_OVERSHOOT_STDS * max(data.std)):
        raise ShiftplugError(
            f"the pixels have run away: at iteration {iteration} they span {low:.3g} to {high:.3g}, and real ones 0 "
            f"to 1; lower image_lr from {recipe.learning_rate(0):g}"
            + (f", and delete {run.checkpoint} if it is there" if run.checkpoint else "")
        )


def _check_finite(recipe: Recipe, tensors: list[Tensor], iteration: int, step: int, run: Run) -> None:
    if not torch.stack([tensor.detach().sum() for tensor in tensors]).isfinite().all():
        kept = f"; {run.checkpoint} has the last good state" if run.checkpoint and iteration + step > 2 else ""
        raise ShiftplugError(
            f"matching diverged at iteration {iteration}, step {step}; {recipe.divergence_advice}{kept}"
        )


# What every recipe does with the real images before it matches on them.


def check_classes(data: ClassImages) -> None:
    if len(data) < 2:
        raise ShiftplugError(f"gradient matching needs two classes or more; the data has only {data.classes[0]!r}")


def sample_rows(data: ClassImages, most: int) -> list[Tensor]:
    """For each class, up to `most` different rows of `data.mixed`, drawn with the global generator."""
    starts = accumulate(data.counts[:-1], initial=0)
    return [start + torch.randperm(count)[:most] for start, count in zip(starts, data.counts, strict=True)]


def freeze_norms(network: nn.Module, data: ClassImages, whitening: Whitening | None = None) -> None:
    """Put the network in eval mode. BatchNorm first sees real images: a few synthetic ones cannot give statistics."""
    if batch_norms(network):
        images = torch.cat([data.sample(label, _NORM_IMAGES) for label in range(len(data))])
        images = normalize(images, data.mean, data.std)
        with torch.no_grad():
            network.train()(images if whitening is None else whitening(images))
    network.eval()
