"""What `dc-fast` does at each place in the loop."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from plugin_dc._fast.options import FastOptions
from plugin_dc._head import RealBatch, weighted_distance
from plugin_dc._loop import cosine_rate
from plugin_dc._real_data import freeze_norms
from shiftplug import ClassImages, Run
from shiftplug.toolkit import Backprop, normalize, unpack

_GRAPH_PIXELS = 2**18  # whose activations are held at once; more than that are computed twice


class FastRecipe:
    """A network's real features are computed once, and serve all its steps."""

    remedy = "lower image_lr"

    def __init__(self, data: ClassImages, fresh: Callable[[], nn.Module], options: FastOptions, run: Run) -> None:
        self.data, self.fresh, self.options, self.run = data, fresh, options, run
        self.own = torch.tensor(run.share(len(data)), dtype=torch.long, device=run.device)
        self.piece = max(1, _GRAPH_PIXELS // (data.shape[1] * data.shape[2]))
        self.width = Backprop().features(fresh().eval(), torch.zeros(2, *data.shape)).shape[1]

    @torch.no_grad()
    def begin(self, progress: float) -> tuple[nn.Module, dict[str, Any]]:
        data, network = self.data, self.fresh().to(self.run.device)
        freeze_norms(network, data)
        # Every process draws for every class, so that a class's draws do not depend on who has it.
        starts = torch.tensor([0, *data.counts]).cumsum(0)
        rows = [
            starts[label] + torch.randperm(count)[: self.options.real_batch] for label, count in enumerate(data.counts)
        ]
        labels = torch.repeat_interleave(torch.tensor(list(map(len, rows)))).to(self.run.device)
        features = torch.zeros(len(labels), self.width, device=self.run.device)
        everyones = torch.cat(rows)
        for places in self._pieces(torch.isin(labels, self.own).nonzero()[:, 0]):
            images, _ = data.mixed(everyones[places.cpu()])
            features[places] = Backprop().features(network, normalize(images, data.mean, data.std))
        self.real = RealBatch.of(self.run.total(features), labels)
        return network, {}

    def match(self, network: nn.Module, synthetic: Tensor) -> tuple[Tensor, Tensor]:
        options, slots = self.options, synthetic.detach().requires_grad_()
        own = self._features(network, slots)
        features = self.run.total(own.detach()).requires_grad_()  # the last layer is trained on all the classes
        distance, head_loss = weighted_distance(features, self.real, options.untrained, options.trained, options.ridge)
        (slope,) = torch.autograd.grad(distance, features)
        gradient = torch.autograd.grad(own, slots, slope)[0] if len(self.own) else torch.zeros_like(slots)

        rough = options.smooth * variation(slots)
        loss = head_loss + rough
        return len(slots) * loss.detach(), self.run.total(gradient) + torch.autograd.grad(rough, slots)[0]

    def rate(self, progress: float) -> float:
        return cosine_rate(self.options.image_lr, progress)

    def train(self, network: nn.Module, synthetic: Tensor) -> None:
        """Only the last layer is trained, and `match` does that anew at each step."""

    def _features(self, network: nn.Module, slots: Tensor) -> Tensor:
        """(classes, images, width), with zeros for the classes of other processes."""
        features = slots.new_zeros(len(slots), slots.shape[1] * (4 if self.options.pack else 1), self.width)
        if not len(self.own):
            return features
        images = slots[self.own].flatten(0, 1)
        if self.options.pack:
            images = unpack(images.cpu()).to(slots.device)  # a resize's gradient on a GPU is not repeatable
        forward: Callable[[Tensor], Tensor] = partial(Backprop().features, network)
        if len(images) > self.piece:
            forward = partial(checkpoint, forward, use_reentrant=False)
        found = torch.cat([forward(piece) for piece in self._pieces(images)]) / self.real.unit
        return features.index_put((self.own,), found.unflatten(0, (len(self.own), -1)))

    def _pieces(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.split(self.piece) if len(rows) else ()


def variation(images: Tensor) -> Tensor:
    """The mean step between neighbouring pixels, down plus across. Rounded at zero, where a sign would be erratic."""
    steps = (images.diff(dim=axis) for axis in (-2, -1) if images.shape[axis] > 1)
    return sum((F.smooth_l1_loss(step, torch.zeros_like(step), beta=0.02) for step in steps), 0 * images.sum())
