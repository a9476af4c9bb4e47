"""The networks that the images are learned on, each with the features of a real batch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from plugin_dc._head import RealBatch
from plugin_dc._loop import freeze_norms, sample_rows
from plugin_dc._ridge.images import Inputs
from plugin_dc._ridge.presets import BATCH_SIZE, SMALL_SET, Settings
from shiftplug import Run
from shiftplug.toolkit import Backprop, draw_dsa, seeded, train_epoch, warp_cutmix

_GRAPH_PIXELS = 2**20  # whose activations are held at once; more than that are computed twice
_KEPT_NETWORKS = 64
_KEPT_VALUES = 2**26  # their weights and real features together: a quarter of a gigabyte
_SHIFT_PART = 10  # a real batch is shifted by up to this part of a side
_RESET_STEPS = 400  # of training, between resets. An older network would remember images that the set no longer has.


class NetworkPool:
    """A few networks of staggered ages, which take turns to train on the set while it changes."""

    def __init__(self, fresh: Callable[[], nn.Module], settings: Settings, device: torch.device) -> None:
        self.fresh, self.settings = fresh, settings
        self.networks = nn.ModuleList(fresh() for _ in range(settings.networks)).to(device)
        self.trainable = [[each for each in network.parameters() if each.requires_grad] for network in self.networks]
        self.sgd = torch.optim.SGD(self.networks.parameters(), lr=0.03, momentum=0.9, weight_decay=0.005)

    def train(self, turn: int, inputs: Tensor, targets: Tensor) -> None:
        """Take a few steps on random batches of the set, with the network whose turn it is."""
        steps = 3 if len(inputs) <= SMALL_SET else 6
        (lap, place), laps = divmod(turn, len(self.networks)), _RESET_STEPS // steps
        network, weights = self.networks[place], self.trainable[place]
        if lap and (lap + place * laps // len(self.networks)) % laps == 0:
            network.load_state_dict(self.fresh().state_dict())
            for weight in weights:
                self.sgd.state.pop(weight, None)
        for weight in weights:  # they are frozen while the images step
            weight.requires_grad_()
        backprop = Backprop(amp=self.settings.amp, shared=True)
        for _ in range(steps):
            rows = torch.randperm(len(inputs))[:BATCH_SIZE]
            batch = self._augmented(inputs[rows], targets[rows])
            train_epoch(network, self.sgd, *batch, backprop=backprop)  # one step, as it is one batch

    def _augmented(self, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if self.settings.cutmix:
            return warp_cutmix(inputs, targets, flip=self.settings.flip)
        return draw_dsa(inputs.shape[1:], len(inputs), flip=self.settings.flip)(inputs), targets


class Networks:
    """Gives each iteration its network and real batch. Each process computes the features of its own classes.

    Real features are the largest cost. So only one iteration in `reuse` starts a turn, which has a fresh network (or
    trains one of the pool) and a new real batch. The other iterations repeat one of the recent turns. Those need no
    checkpoint, since the seed and the pool determine them.
    """

    def __init__(self, inputs: Inputs, fresh: Callable[[], nn.Module], settings: Settings, run: Run) -> None:
        self.inputs, self.fresh, self.settings, self.run = inputs, fresh, settings, run
        data, network = inputs.data, fresh().eval()
        self.own = torch.tensor(run.share(len(data)), dtype=torch.long, device=run.device)
        self.width = Backprop().features(network, torch.zeros(2, *data.shape)).shape[1]
        self.features = Backprop(amp=settings.amp).features
        self.piece = max(1, _GRAPH_PIXELS // (data.shape[1] * data.shape[2]))

        self.pool = NetworkPool(fresh, settings, run.device) if settings.networks else None
        self.state: dict[str, Any] = {"networks": self.pool.networks, "network_sgd": self.pool.sgd} if self.pool else {}
        values = len(data) * settings.real_batch * self.width + sum(each.numel() for each in network.parameters())
        fitting = max(1, min(settings.networks or _KEPT_NETWORKS, _KEPT_VALUES // values))
        self.recent = fitting if settings.reuse > 1 else 1
        self.turns: dict[int, tuple[nn.Module, RealBatch]] = {}

    def draw(self, iteration: int, learned: Tensor, labels: Tensor) -> tuple[nn.Module, RealBatch]:
        """A pool trains on the set as it is now: the images `learned` (N, C, H, W), and `labels` (N, classes)."""
        turn, repeat = divmod(iteration, self.settings.reuse)
        self.turns.pop(turn - self.recent, None)
        if repeat:  # each turn serves equally often, at times far apart
            turn = (turn - repeat * self.recent // self.settings.reuse) % (turn + 1)
        elif self.pool:
            self.pool.train(turn, self.inputs.synthetic(learned), labels)
        if turn not in self.turns:
            with seeded(self.run.seed, 1, turn * self.settings.reuse, device=self.run.device):
                network = self._network(turn).eval().requires_grad_(False)
                self.turns[turn] = network, self._real_batch(network)
        return self.turns[turn]

    def _network(self, turn: int) -> nn.Module:
        if self.pool:
            return self.pool.networks[turn % len(self.pool.networks)]
        network = self.fresh().to(self.run.device)
        freeze_norms(network, self.inputs.data, self.inputs.whitening)
        return network

    def _real_batch(self, network: nn.Module) -> RealBatch:
        # Every process draws for every class, so that a class's draws do not depend on who has it.
        rows = sample_rows(self.inputs.data, self.settings.real_batch)
        counts = torch.tensor(list(map(len, rows)))
        labels = torch.repeat_interleave(counts)
        own = torch.isin(labels, self.own.cpu())
        pieces = torch.cat(rows)[own].split(self.piece) if own.any() else ()
        axes = [3] if self.settings.flip and torch.rand(()) < 0.5 else []  # mirror images are more real data
        sides = self.inputs.data.shape[1:] if self.settings.shift else ()  # and so are shifted ones
        shifts = [int(torch.randint(-(side // _SHIFT_PART), side // _SHIFT_PART + 1, ())) for side in sides] or [0, 0]
        found = [self.features(network, self.inputs.real(piece).flip(axes).roll(shifts, (2, 3))) for piece in pieces]
        features = torch.cat(found) if found else torch.zeros(0, self.width, device=self.run.device)
        return RealBatch.of(features, labels[own].to(self.run.device), counts, self.run.total)

    def synthetic_features(self, network: nn.Module, inputs: Tensor) -> Tensor:
        """From `inputs` (classes, n, C, H, W) to features (classes, n, width). Other processes' classes get zeros."""
        features = inputs.new_zeros(*inputs.shape[:2], self.width)
        if not len(self.own):
            return features
        first, *others = inputs[self.own].flatten(0, 1).split(self.piece)
        recomputed = [checkpoint(self.features, network, piece, use_reentrant=False) for piece in others]
        found = torch.cat([self.features(network, first), *recomputed])  # the backward pass frees the first at once
        return features.index_put((self.own,), found.unflatten(0, (len(self.own), -1)))
