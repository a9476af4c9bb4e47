"""Passes of a batch through a network, in chunks that suit the device."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shiftplug._condensation.networks.architectures import ExternalNetwork
from shiftplug._core.errors import ShiftplugError, one_line
from shiftplug._core.processes import current_processes
from shiftplug._core.runtime import total_memory, without_autocast
from shiftplug._models.features import features_and_logits
from shiftplug._models.norm_layers import batch_norms

# A CPU wants a chunk's activations to stay in cache. A GPU wants large chunks, and is limited only to bound its memory.
_CPU_PIXELS = {128: 2**14, 16: 2**15, 0: 2**18}  # by the least channels of the first convolution
_GPU_PIXELS = 2**21
_GPU_SHARE = 0.25  # of the device's memory, that one pass may take
_COPIES = 2  # of each layer's activation at the peak of a pass: itself, and its gradient

_accelerator_chunks: WeakKeyDictionary[nn.Module, dict[tuple[torch.device, tuple[int, ...]], int]] = WeakKeyDictionary()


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
    unknown = isinstance(network, ExternalNetwork) and network.training
    return unknown or any(layer.training or layer.running_mean is None for layer in batch_norms(network))


@dataclass(frozen=True, kw_only=True)
class Backprop:
    """Passes batches through one of `build_network`'s networks, a chunk at a time.

    Args:
        chunk: The images in one pass. Left out, as many as suit the CPU's cache or the accelerator's memory.
        compile: Use `torch.compile`.
        amp: Compute in bfloat16 where autocast does. Only this changes more than the last digits.
        shared: Within `shiftplug.sharded`, each process takes a share of the batch in `gradients`, and all get the
            sum. All must make the same call. A network whose images may affect each other is not shared.

    Example:
        >>> network = build_network("convnet", (3, 8, 8), 3).eval()
        >>> gradients, logits = Backprop().gradients(network, images, labels)
        >>> len(gradients) == len(list(network.parameters())), logits.shape
        (True, torch.Size([12, 3]))
    """

    chunk: int | None = None
    compile: bool = False
    amp: bool = False
    shared: bool = False

    def chunk_for(self, network: nn.Module, shape: Sequence[int], device: torch.device) -> int:
        """The images of `shape` (C, H, W) in one pass through `network` on `device`.

        It is a rule and not a timing, since the order of a sum must not vary between runs.
        """
        if self.chunk:
            return self.chunk
        if device.type != "cpu":
            return _accelerator_chunk(network, shape, device)
        channels = next((layer.out_channels for layer in network.modules() if isinstance(layer, nn.Conv2d)), 0)
        pixels = next(pixels for least, pixels in _CPU_PIXELS.items() if channels >= least)
        return max(1, pixels // (shape[1] * shape[2]))

    def gradients(self, network: nn.Module, images: Tensor, labels: Tensor) -> tuple[list[Tensor], Tensor]:
        """The mean cross-entropy's gradient for each trainable parameter of `network`, and the logits (N, classes).

        `images` are (N, C, H, W), and `labels` (N,), or probabilities (N, classes).
        """
        if _mixes_images(network):
            return self._summed(network, images, labels, len(images), len(images))
        processes, chunk = current_processes(), self.chunk_for(network, images.shape[1:], images.device)
        if not (self.shared and 1 < processes.size <= len(images)):
            return self._summed(network, images, labels, chunk, len(images))
        rows = slice(processes.rank, None, processes.size)
        gradients, own = self._summed(network, images[rows], labels[rows], chunk, len(images))
        logits = own.new_zeros(len(images), own.shape[1])
        logits[rows] = own
        *gradients, logits = processes.totals([*gradients, logits])
        return gradients, logits

    def _summed(
        self, network: nn.Module, images: Tensor, labels: Tensor, chunk: int, batch_size: int
    ) -> tuple[list[Tensor], Tensor]:
        """What `images` add to the gradient of a batch of `batch_size`, and their logits."""
        totals: list[Tensor] = []
        logits = []
        for x, y in zip(self._split(network, images, chunk), labels.split(chunk), strict=True):
            summed_loss = _compiled() if self.compile and len(x) == chunk else _summed_loss
            try:
                with self._precision(x.device):
                    loss, some = summed_loss(network, x, y)
                part = torch.autograd.grad(loss / batch_size, trainable(network), materialize_grads=True)
            except RuntimeError as error:
                if self.compile and isinstance(error, torch._dynamo.exc.TorchDynamoException):
                    raise ShiftplugError(f"torch.compile failed; set compile=false ({one_line(error)})") from error
                raise
            totals = list(map(torch.add, totals, part)) if totals else list(part)
            logits.append(some)
        return totals, torch.cat(logits)

    def _split(self, network: nn.Module, images: Tensor, chunk: int) -> tuple[Tensor, ...]:
        """On a CPU, channels_last is twice as fast.

        The compiler chooses its own layout. Somebody else's network may call `view`, which fails on this one.
        """
        if images.is_cpu and not self.compile and not isinstance(network, ExternalNetwork):
            images = images.to(memory_format=torch.channels_last)
        return images.split(chunk)

    def _precision(self, device: torch.device) -> AbstractContextManager[Any]:
        return torch.autocast(device.type, torch.bfloat16) if self.amp else without_autocast(device)

    @torch.no_grad()
    def logits(self, network: nn.Module, images: Tensor) -> Tensor:
        """The logits (N, classes) of `images` (N, C, H, W). `network` must be in eval mode."""
        chunk = self.chunk_for(network, images.shape[1:], images.device)
        return torch.cat([network(x) for x in self._split(network, images, chunk)])

    def features(self, network: nn.Module, images: Tensor) -> Tensor:
        """What the last linear layer of `network` is given, (N, width), in eval mode.

        It has a graph only if `images` requires a gradient. That is quickest if the weights require none.
        """
        chunk, found = self.chunk_for(network, images.shape[1:], images.device), []
        with torch.set_grad_enabled(images.requires_grad and torch.is_grad_enabled()), self._precision(images.device):
            for x in self._split(network, images, chunk):
                features, _ = features_and_logits(network, x)
                if features is None:
                    raise ShiftplugError("the network must end in an nn.Linear layer; choose another arch")
                found.append(features)
        return torch.cat(found).to(images.dtype)


def _accelerator_chunk(network: nn.Module, shape: Sequence[int], device: torch.device) -> int:
    """As many images as fit in a share of the device's memory. A power of two, so that similar cards agree."""
    chunks, key = _accelerator_chunks.setdefault(network, {}), (device, tuple(shape))
    if key not in chunks:
        fitting = max(1, int(_GPU_SHARE * total_memory(device)) // (_COPIES * _activation_bytes(network, shape)))
        chunks[key] = min(2 ** (fitting.bit_length() - 1), max(1, _GPU_PIXELS // (shape[1] * shape[2])))
    return chunks[key]


@torch.no_grad()
def _activation_bytes(network: nn.Module, shape: Sequence[int]) -> int:
    """The size of one image and of each layer's input or output, whichever is larger. The network is unchanged."""
    images = next(network.parameters()).new_zeros(2, *shape)
    sizes = [images.nbytes]

    def note(layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        sizes.append(max(getattr(each, "nbytes", 0) for each in (*inputs, output)))

    with ExitStack() as undo:
        for layer in network.modules():
            undo.callback(setattr, layer, "training", layer.training)
            layer.training = False
            if not any(True for _ in layer.children()):
                undo.enter_context(layer.register_forward_hook(note))
        network(images)
    return sum(sizes) // len(images)
