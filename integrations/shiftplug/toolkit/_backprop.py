"""The gradient of a batch's cross-entropy, by the quickest way that gives the same value."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shiftplug._errors import ShiftplugError, brief
from shiftplug.toolkit._architectures import Foreign
from shiftplug.toolkit._networks import ConvNet
from shiftplug.toolkit._norm import batch_norms
from shiftplug.toolkit._unrolled import Unrolled, can_unroll

# Pixels in one pass. A CPU wants the activations to stay in cache, and enough images to be worth reading the weights
# for. A GPU wants large passes, and is limited only to bound its memory.
_UNROLLED_PIXELS = 2**14
_CONVNET_PIXELS = 2**13
_WIDE_PIXELS = 2**15
_NARROW_PIXELS = 2**18  # the MLP and LeNet
_GPU_PIXELS = 2**21


def trainable(network: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in network.parameters() if parameter.requires_grad]


def _summed_loss(network: nn.Module, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    logits = network(images).to(images.dtype)
    return F.cross_entropy(logits, labels, reduction="sum"), logits.detach()


@functools.cache
def _compiled() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(_summed_loss, dynamic=False)


def _mixes_images(network: nn.Module) -> bool:
    """Whether an image's logits may depend on the rest of its batch."""
    unknown = isinstance(network, Foreign) and network.training
    return unknown or any(layer.training or layer.running_mean is None for layer in batch_norms(network))


@dataclass(frozen=True, kw_only=True)
class Backprop:
    """How to pass a batch through one of `build_network`'s networks.

    `chunk` is the images in one pass; left out, a rule chooses. `compile` uses `torch.compile`. `amp` computes in
    bfloat16 where autocast does, and is the only one that changes more than the last digits.
    """

    chunk: int | None = None
    compile: bool = False
    amp: bool = False

    def unrolls(self, network: nn.Module, shape: Sequence[int], device: torch.device) -> bool:
        """Whether the ConvNet's written-out pass stands in for autograd, for images of `shape` (C, H, W)."""
        return not self.amp and can_unroll(network, shape, device)

    def chunk_for(self, network: nn.Module, shape: Sequence[int], device: torch.device) -> int:
        """A rule and not a timing, since the order of a sum must not vary between runs."""
        if device.type != "cpu":
            pixels = _GPU_PIXELS
        elif isinstance(network, ConvNet):
            pixels = _UNROLLED_PIXELS if self.unrolls(network, shape, device) else _CONVNET_PIXELS
            pixels = pixels * 128 // len(next(network.parameters()))  # a narrower first layer leaves room for more
        else:
            wide = isinstance(network, Foreign) or any(getattr(m, "out_channels", 0) > 16 for m in network.modules())
            pixels = _WIDE_PIXELS if wide else _NARROW_PIXELS
        return self.chunk or max(1, pixels // (shape[1] * shape[2]))

    def gradients(self, network: nn.Module, images: Tensor, labels: Tensor) -> tuple[list[Tensor], Tensor]:
        """The mean cross-entropy's gradient for each parameter that requires one, and the logits."""
        shape, device = images.shape[1:], images.device
        chunk = len(images) if _mixes_images(network) else self.chunk_for(network, shape, device)
        try:
            if self.unrolls(network, shape, device):
                return Unrolled(network, shape).gradients(images, labels, chunk, self.compile)
            return self._by_autograd(network, images, labels, chunk)
        except RuntimeError as error:
            if self.compile and isinstance(error, torch._dynamo.exc.TorchDynamoException):
                raise ShiftplugError(f"torch.compile failed; set compile=false ({brief(error)})") from error
            raise

    def _by_autograd(
        self, network: nn.Module, images: Tensor, labels: Tensor, chunk: int
    ) -> tuple[list[Tensor], Tensor]:
        parameters = trainable(network)
        totals: list[Tensor] = []
        logits = []
        for x, y in zip(images.split(chunk), labels.split(chunk), strict=True):
            with torch.autocast(x.device.type, torch.bfloat16, enabled=self.amp):
                loss, some = (_compiled() if self.compile and len(x) == chunk else _summed_loss)(network, x, y)
            part = torch.autograd.grad(loss / len(images), parameters, materialize_grads=True)
            if totals:
                torch._foreach_add_(totals, part)
            else:  # autograd may give one tensor for two parameters, or a broadcast view
                totals = [gradient.clone() for gradient in part] if len(images) > chunk else list(part)
            logits.append(some)
        return totals, torch.cat(logits)

    @torch.no_grad()
    def logits(self, network: nn.Module, images: Tensor) -> Tensor:
        """What `network(images)` gives in eval mode, which it must be in."""
        if isinstance(network, ConvNet):
            return network[-1](self.features(network, images))
        return torch.cat([network(x) for x in images.split(self.chunk_for(network, images.shape[1:], images.device))])

    def features(self, network: nn.Module, images: Tensor) -> Tensor:
        """What the last linear layer is given, in eval mode. It has a graph only if `images` requires a gradient."""
        shape, device = images.shape[1:], images.device
        graph = images.requires_grad and torch.is_grad_enabled()
        unrolls = not graph and self.unrolls(network, shape, device)
        forward = Unrolled(network, shape).features if unrolls else functools.partial(_last_input, network)
        with torch.set_grad_enabled(graph):
            return torch.cat([forward(x) for x in images.split(self.chunk_for(network, shape, device))])


def _last_input(network: nn.Module, images: Tensor) -> Tensor:
    calls: deque[tuple[tuple[Tensor, ...], Tensor]] = deque(maxlen=1)
    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(lambda _, given, made: calls.append((given, made))))
        logits = network(images)
    if not (calls and calls[0][0] and calls[0][1].flatten(1).shape == logits.shape):
        raise ShiftplugError("the network must end in an nn.Linear layer; choose another arch")
    return calls[0][0][0].flatten(1)
