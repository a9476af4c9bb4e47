"""The gradient of a batch's cross-entropy, by the quickest way that gives the same value."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shiftplug._condensation.networks.architectures import ConvNet, ExternalNetwork
from shiftplug._core.errors import ShiftplugError, one_line
from shiftplug._core.processes import current_processes
from shiftplug._core.runtime import total_memory, without_autocast
from shiftplug._models.features import features_and_logits
from shiftplug._models.norm_layers import batch_norms

# Pixels in one pass. A CPU wants the activations to stay in cache, and enough images to be worth reading the weights
# for. A GPU wants large passes, and is limited only to bound its memory.
_UNROLLED_PIXELS = 2**14
_CONVNET_PIXELS = 2**13
_WIDE_PIXELS = 2**15
_NARROW_PIXELS = 2**18  # the MLP and LeNet
_GPU_PIXELS = 2**21
_GPU_SHARE = 0.25  # of the device's memory, that one pass may take
_COPIES = 2  # of each layer's output at the peak of a pass: itself, and its gradient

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
    """Passes batches through one of `build_network`'s networks, in the quickest way that gives the same values.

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

    def unrolls(self, network: nn.Module, shape: Sequence[int], device: torch.device) -> bool:
        """Whether a hand-written pass replaces autograd for `network`, on images of `shape` (C, H, W) on `device`."""
        return self._training_pass(network, shape, device) is not None

    def in_c(self, network: nn.Module, shape: Sequence[int], device: torch.device) -> bool:
        """Whether the pass in C serves `network`, on images of `shape` on `device`. It needs no chunk or compiling."""
        return getattr(self._cpu_pass(network, shape, device), "in_c", False)

    def _cpu_pass(self, network: Any, shape: Sequence[int], device: torch.device) -> Any:
        """What `with_cpu_kernels` offers for the network, or None."""
        return network.cpu_pass(network, shape, device) if hasattr(network, "cpu_pass") and not self.amp else None

    def _training_pass(self, network: nn.Module, shape: Sequence[int], device: torch.device) -> Any:
        """That pass gives every parameter's gradient, so it serves only where none is frozen."""
        return self._cpu_pass(network, shape, device) if all(p.requires_grad for p in network.parameters()) else None

    def chunk_for(self, network: nn.Module, shape: Sequence[int], device: torch.device) -> int:
        """The images of `shape` (C, H, W) in one pass through `network` on `device`.

        It is a rule and not a timing, since the order of a sum must not vary between runs.
        """
        if self.chunk:
            return self.chunk
        if device.type != "cpu":
            return _accelerator_chunk(network, shape, device)
        if isinstance(network, ConvNet):
            pixels = _UNROLLED_PIXELS if self.unrolls(network, shape, device) else _CONVNET_PIXELS
            pixels = pixels * 128 // len(next(network.parameters()))  # a narrower first layer leaves room for more
        else:
            wide = isinstance(network, ExternalNetwork) or any(
                getattr(m, "out_channels", 0) > 16 for m in network.modules()
            )
            pixels = _WIDE_PIXELS if wide else _NARROW_PIXELS
        return max(1, pixels // (shape[1] * shape[2]))

    def gradients(self, network: nn.Module, images: Tensor, labels: Tensor) -> tuple[list[Tensor], Tensor]:
        """The mean cross-entropy's gradient for each trainable parameter of `network`, and the logits (N, classes).

        `images` are (N, C, H, W), and `labels` (N,), or probabilities (N, classes).
        """
        if self.shared and 1 < current_processes().size <= len(images) and not _mixes_images(network):
            return self._shared_gradients(network, images, labels)
        shape, device = images.shape[1:], images.device
        by_hand = self._training_pass(network, shape, device)
        whole = _mixes_images(network) or (by_hand and by_hand.in_c)
        chunk = len(images) if whole else self.chunk_for(network, shape, device)
        try:
            if by_hand:
                return by_hand(network, shape).gradients(images, labels, chunk, self.compile)
            return self._by_autograd(network, images, labels, chunk)
        except RuntimeError as error:
            if self.compile and isinstance(error, torch._dynamo.exc.TorchDynamoException):
                raise ShiftplugError(f"torch.compile failed; set compile=false ({one_line(error)})") from error
            raise

    def _shared_gradients(self, network: nn.Module, images: Tensor, labels: Tensor) -> tuple[list[Tensor], Tensor]:
        processes = current_processes()
        rows = slice(processes.rank, None, processes.size)
        gradients, own = replace(self, shared=False).gradients(network, images[rows], labels[rows])
        gradients = [each * (len(own) / len(images)) for each in gradients]
        logits = own.new_zeros(len(images), own.shape[1])
        logits[rows] = own
        *gradients, logits = processes.totals([*gradients, logits])
        return gradients, logits

    def _precision(self, device: torch.device) -> AbstractContextManager[Any]:
        return torch.autocast(device.type, torch.bfloat16) if self.amp else without_autocast(device)

    def _by_autograd(
        self, network: nn.Module, images: Tensor, labels: Tensor, chunk: int
    ) -> tuple[list[Tensor], Tensor]:
        parameters = trainable(network)
        totals: list[Tensor] = []
        logits = []
        for x, y in zip(images.split(chunk), labels.split(chunk), strict=True):
            with self._precision(x.device):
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
        """The logits (N, classes) of `images` (N, C, H, W). `network` must be in eval mode."""
        if isinstance(network, ConvNet):
            return network[-1](self.features(network, images))
        return torch.cat([network(x) for x in images.split(self.chunk_for(network, images.shape[1:], images.device))])

    def features(self, network: nn.Module, images: Tensor) -> Tensor:
        """What the last linear layer of `network` is given, (N, width), in eval mode.

        It has a graph only if `images` requires a gradient. That is quickest if the weights require none.
        """
        shape, device = images.shape[1:], images.device
        graph = images.requires_grad and torch.is_grad_enabled()
        by_hand = self._cpu_pass(network, shape, device)
        if by_hand and by_hand.in_c and not (graph and trainable(network)):
            return by_hand(network, shape).features(images)
        forward = by_hand(network, shape).features if by_hand and not graph else functools.partial(_features, network)
        with torch.set_grad_enabled(graph), self._precision(device) if self.amp else nullcontext():
            features = torch.cat([forward(x) for x in images.split(self.chunk_for(network, shape, device))])
        return features.to(images.dtype) if self.amp else features


def _features(network: nn.Module, images: Tensor) -> Tensor:
    features, _ = features_and_logits(network, images)
    if features is None:
        raise ShiftplugError("the network must end in an nn.Linear layer; choose another arch")
    return features


def _accelerator_chunk(network: nn.Module, shape: Sequence[int], device: torch.device) -> int:
    """As many images as fit in a share of the device's memory. A power of two, so that similar cards agree."""
    chunks, key = _accelerator_chunks.setdefault(network, {}), (device, tuple(shape))
    if key not in chunks:
        fitting = max(1, int(_GPU_SHARE * total_memory(device)) // (_COPIES * _activation_bytes(network, shape)))
        chunks[key] = min(2 ** (fitting.bit_length() - 1), max(1, _GPU_PIXELS // (shape[1] * shape[2])))
    return chunks[key]


@torch.no_grad()
def _activation_bytes(network: nn.Module, shape: Sequence[int]) -> int:
    """The size of one image and of every layer's output for it. The network is left as it was."""
    images = next(network.parameters()).new_zeros(2, *shape)
    sizes = [images.nbytes]
    with ExitStack() as undo:
        for layer in network.modules():
            undo.callback(setattr, layer, "training", layer.training)
            layer.training = False
            if not any(True for _ in layer.children()):
                hook = layer.register_forward_hook(lambda _, __, output: sizes.append(getattr(output, "nbytes", 0)))
                undo.enter_context(hook)
        network(images)
    return sum(sizes) // len(images)
