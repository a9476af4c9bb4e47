"""The last layer's inputs, for real and synthetic images. Each process computes those of its own classes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from plugin_dc._head import RealBatch
from plugin_dc._real_data import sample_rows
from shiftplug import ClassImages, Run
from shiftplug.toolkit import Backprop

_GRAPH_PIXELS = 2**18  # whose activations are held at once; more than that are computed twice
_AMP_PIXELS = 2**10  # of an image; smaller ones have too little arithmetic to pay for the casts


def has_bfloat16(device: torch.device) -> bool:
    """Whether this is a CPU that multiplies in bfloat16. Any other emulates it, far more slowly than float32."""
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


class Features:
    """For networks that are built like `network`. `amp` is for the real images; None leaves it to the hardware."""

    def __init__(self, data: ClassImages, network: nn.Module, run: Run, amp: bool | None) -> None:
        self.data, self.run = data, run
        self.own = torch.tensor(run.share(len(data)), dtype=torch.long, device=run.device)
        self.width = Backprop().features(network.eval(), torch.zeros(2, *data.shape)).shape[1]
        pixels = data.shape[1] * data.shape[2]
        self.piece = max(1, _GRAPH_PIXELS // pixels)
        self.amp = has_bfloat16(run.device) and pixels >= _AMP_PIXELS if amp is None else amp

    @torch.no_grad()
    def real(self, network: nn.Module, each: int, read: Callable[[Tensor], Tensor]) -> RealBatch:
        """Of up to `each` images a class. `read` gives the network's input for rows of `data.mixed`."""
        # Every process draws for every class, so that a class's draws do not depend on who has it.
        rows = sample_rows(self.data, each)
        counts = torch.tensor(list(map(len, rows)))
        labels = torch.repeat_interleave(counts)
        own = torch.isin(labels, self.own.cpu())
        found = [Backprop(amp=self.amp).features(network, read(piece)) for piece in self._pieces(torch.cat(rows)[own])]
        features = torch.cat(found) if found else torch.zeros(0, self.width, device=self.run.device)
        return RealBatch.of(features, labels[own].to(self.run.device), counts, self.run.total)

    def synthetic(
        self, network: nn.Module, images: Tensor, inputs_of: Callable[[Tensor], Tensor], count: int
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Every class's features (classes, `count`, width), and a function from their gradient to that of `images`.

        `images` are (classes, ipc, C, H, W), and `inputs_of` turns those of a class into `count` inputs.
        """
        leaf, own = images.detach().requires_grad_(), images.new_zeros(len(images), count, self.width)
        if len(self.own):
            inputs = inputs_of(leaf[self.own].flatten(0, 1))
            forward: Callable[[Tensor], Tensor] = partial(Backprop().features, network)
            if len(inputs) > self.piece:
                forward = partial(checkpoint, forward, use_reentrant=False)
            found = torch.cat([forward(piece) for piece in self._pieces(inputs)])
            own = own.index_put((self.own,), found.unflatten(0, (len(self.own), -1)))

        def backward(gradient: Tensor) -> Tensor:
            local = torch.autograd.grad(own, leaf, gradient)[0] if len(self.own) else torch.zeros_like(leaf)
            return self.run.total(local)

        return self.run.total(own.detach()).requires_grad_(), backward

    def _pieces(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.split(self.piece) if len(rows) else ()
