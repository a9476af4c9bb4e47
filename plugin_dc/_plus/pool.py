"""A few networks of staggered ages, which train on the set while it changes."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from plugin_dc._plus.settings import BATCH_SIZE, Settings
from shiftplug.toolkit import Backprop, draw_dsa, warp_cutmix

_RESET_STEPS = 400  # of training, between resets. An older network would remember images that the set no longer has.


class NetworkPool:
    """Each iteration trains one network, in round-robin order. All its state is in `networks` and `sgd`."""

    def __init__(self, fresh: Callable[[], nn.Module], settings: Settings, steps: int, device: torch.device) -> None:
        self.fresh, self.settings, self.steps = fresh, settings, steps
        self.networks = nn.ModuleList(fresh() for _ in range(settings.networks)).to(device)
        self.trainable = [[each for each in network.parameters() if each.requires_grad] for network in self.networks]
        self.sgd = torch.optim.SGD(self.networks.parameters(), lr=0.03, momentum=0.9, weight_decay=0.005)

    def train_next(self, iteration: int, inputs: Tensor, targets: Tensor) -> nn.Module:
        """This iteration's network, after `steps` more steps on random batches of the set."""
        (turn, place), turns = divmod(iteration, len(self.networks)), _RESET_STEPS // self.steps
        network, weights = self.networks[place].train(), self.trainable[place]
        if turn and (turn + place * turns // len(self.networks)) % turns == 0:
            network.load_state_dict(self.fresh().state_dict())
            for weight in weights:
                self.sgd.state.pop(weight, None)
        for weight in weights:
            weight.requires_grad_()
        for _ in range(self.steps):
            rows = torch.randperm(len(inputs))[:BATCH_SIZE]
            batch = self._augmented(inputs[rows], targets[rows])
            for weight, gradient in zip(weights, Backprop(shared=True).gradients(network, *batch)[0], strict=True):
                weight.grad = gradient
            self.sgd.step()
        network.zero_grad()  # so that the shared optimizer skips it while another network trains
        return network

    def _augmented(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if self.settings.cutmix:
            return warp_cutmix(inputs, targets, flip=self.settings.flip)
        return draw_dsa(inputs.shape[1:], len(inputs), flip=self.settings.flip)(inputs), targets
