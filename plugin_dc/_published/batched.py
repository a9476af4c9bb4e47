"""The matching step for several classes in one pass. On a GPU, a class at a time is bound by kernel launches."""

from collections.abc import Iterable
from contextlib import nullcontext
from itertools import chain, islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call, grad, grad_and_value, vmap
from torch.nn.attention import SDPBackend, sdpa_kernel

from plugin_dc._published.matching import Pair, distance, matched_weights

_WEIGHTS = 2**27  # in all the classes of a pass, since each has its own gradient of every weight


class Batched:
    """Called as `image_gradients` is, for any network that is built like `network`.

    `real_batch` is the size of the largest real batch, and `chunk` the real images in one pass.
    """

    def __init__(self, network: nn.Module, real_batch: int, chunk: int, *, amp: bool) -> None:
        self.template, self.real_batch, self.chunk, self.amp = network.eval(), real_batch, chunk, amp
        self.matched = list(matched_weights(network))
        weights = sum(weight.numel() for weight in network.parameters())
        self.classes = max(1, min(chunk // real_batch, _WEIGHTS // weights))

    def __call__(self, network: nn.Module, pairs: Iterable[Pair]) -> list[tuple[Tensor, Tensor]]:
        state, rest = _state(network), iter(pairs)
        found: list[tuple[Tensor, Tensor]] = []
        while some := list(islice(rest, self.classes)):
            # A small class is filled up with repeats that have no share in the mean.
            places = torch.arange(self.real_batch, device=some[0].real.device)
            real = torch.stack([pair.real[places % len(pair.real)] for pair in some])
            shares = torch.stack([(places < len(pair.real)).to(real) / len(pair.real) for pair in some])
            labels = places.new_tensor([pair.label for pair in some])
            synthetic = torch.stack([pair.synthetic.detach() for pair in some])
            gradients, distances = self._group(labels, real, shares, synthetic, state)
            found += zip(distances, gradients, strict=True)
        return found

    def _group(
        self, labels: Tensor, real: Tensor, shares: Tensor, synthetic: Tensor, state: dict[str, Tensor]
    ) -> tuple[Tensor, ...]:
        weights = [state[name] for name in self.matched]

        def entropy(weights: list[Tensor], label: Tensor, images: Tensor, shares: Tensor | float) -> Tensor:
            logits = functional_call(self.template, state | dict(zip(self.matched, weights, strict=True)), images)
            own = torch.arange(logits.shape[1], device=logits.device) == label
            return -((F.log_softmax(logits.to(images.dtype), dim=1) * own).sum(1) * shares).sum()

        def class_distance(images: Tensor, label: Tensor, target: list[Tensor]) -> Tensor:
            return distance(grad(entropy)(weights, label, images, 1 / len(images)), target)

        with sdpa_kernel(SDPBackend.MATH):
            targets: list[Tensor] = []
            for x, share in zip(real.split(self.chunk, dim=1), shares.split(self.chunk, dim=1), strict=True):
                with (
                    torch.autocast(real.device.type, torch.bfloat16, cache_enabled=False) if self.amp else nullcontext()
                ):
                    part = vmap(grad(entropy), in_dims=(None, 0, 0, 0))(weights, labels, x, share)
                targets = list(map(torch.add, targets, part)) if targets else part
            return vmap(grad_and_value(class_distance))(synthetic, labels, targets)


def _state(network: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.detach() for name, tensor in chain(network.named_parameters(), network.named_buffers())}
