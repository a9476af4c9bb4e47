"""The condensation loop: the paper's Algorithm 1, which every recipe runs on."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from shiftplug import Run, ShiftplugError
from shiftplug.toolkit import global_generators, seeded

_LOSSES = 1000  # that a set records; a longer run's iterations are averaged in groups


class Recipe(Protocol):
    """What is done at each place in the loop. Synthetic images are (classes, ipc, C, H, W), and normalised."""

    remedy: str  # for divergence

    def begin(self) -> tuple[nn.Module, dict[str, Any]]:
        """A fresh network, and by name whatever `train` will change."""

    def match(self, network: nn.Module, synthetic: Tensor) -> tuple[Tensor, Tensor]:
        """The loss summed over classes, and its gradient with respect to `synthetic`."""

    def rate(self, progress: float) -> float:
        """The images' learning rate, when this share of the run is done."""

    def train(self, network: nn.Module, synthetic: Tensor) -> None:
        """What happens to the network between two steps of the images."""


def learn(
    recipe: Recipe, synthetic: Tensor, optimizer: torch.optim.Optimizer, iterations: int, outer: int, run: Run
) -> list[float]:
    """Take `outer` steps of `synthetic` on each of `iterations` networks. Returns the losses, as means over classes."""
    losses = torch.zeros(min(iterations, _LOSSES), 2, dtype=torch.float64)  # a sum and a count
    run_state: dict[str, Any] = {"images": synthetic, "image_sgd": optimizer, "losses": losses}
    done, total = run.restore(**run_state), iterations * outer

    for iteration in range(done // outer, iterations):
        with seeded(run.seed, 1, iteration, device=run.device):
            network, network_state = recipe.begin()
            network_state |= global_generators(run.device)
            if done % outer:  # it stopped within this iteration
                run.restore(**network_state)
            for step in range(done % outer + 1, outer + 1):
                loss, synthetic.grad = recipe.match(network, synthetic)
                optimizer.param_groups[0]["lr"] = recipe.rate(done / total)
                optimizer.step()
                if step < outer:
                    recipe.train(network, synthetic)
                _check_finite([loss, synthetic, *network.parameters()], iteration + 1, step, recipe.remedy, run)
                losses[iteration * len(losses) // iterations] += torch.tensor([float(loss), len(synthetic)])
                done += 1
                run.keep(done, **run_state, **(network_state if step < outer else {}))
                run.progress(done, total)
    return [round(float(summed / count), 3) for summed, count in losses]


def _check_finite(tensors: list[Tensor], iteration: int, step: int, remedy: str, run: Run) -> None:
    if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
        kept = f"; {run.checkpoint} has the last good state" if run.checkpoint and iteration + step > 2 else ""
        raise ShiftplugError(f"matching diverged at iteration {iteration}, step {step}; {remedy}{kept}")
