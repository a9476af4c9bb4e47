"""The ConvNet's forward and backward pass, written out as matrix products for a CPU.

It gives what autograd gives, to rounding, with a third of the multiplications and few passes over memory. Each
block's pooling is a sum, whose factor of 1/4 is folded into the norm's weight and bias. A convolution's bias is left
out: the instance norm removes it, so its gradient is zero.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shiftplug._condensation.kernels.pooling import AveragePool
from shiftplug._condensation.kernels.winograd import Winograd

_LAYERS = [nn.Conv2d, nn.GroupNorm, nn.ReLU, AveragePool] * 3 + [nn.Flatten, nn.Linear]
_WIDTH = 128  # at 32 channels, the transforms cost more than they save
_EPS = 1e-5
_LARGEST_SIDE = 128  # a transform's cost for each pixel grows with the side
_aten = torch.ops.aten


class _Weights(NamedTuple):
    """A ConvNet's weights as the passes want them, or their gradients."""

    kernels: list[Tensor]  # the first is (9 C, out), and the others (36, out, in)
    scales: list[Tensor]
    shifts: list[Tensor]
    head: Tensor
    head_bias: Tensor


def _patches(images: Tensor, padding: int) -> tuple[Tensor, int, int]:
    """Each image's 3 x 3 patches less their mean, (N, 9 C, pixels), sorted by place in a pool; and the pooled size."""
    patches = F.pad(images, (padding,) * 4).unfold(2, 3, 1).unfold(3, 3, 1)
    height, width = patches.shape[2] // 2, patches.shape[3] // 2
    patches = patches.unflatten(3, (width, 2)).unflatten(2, (height, 2)).permute(0, 1, 6, 7, 3, 5, 2, 4)
    patches = patches.reshape(len(images), -1, 4 * height * width)
    return patches - patches.mean(2, keepdim=True), height, width


def _first_block(images: Tensor, padding: int, kernel: Tensor, scale: Tensor, shift: Tensor) -> tuple[Tensor, ...]:
    """The output, then what the backward pass needs.

    A channel's variance is w' S w, where S is the covariance of the image's patches. So the norm becomes a change to
    the small kernel, and never reads the largest feature map.
    """
    patches, height, width = _patches(images, padding)
    spread = torch.bmm(patches, patches.mT) @ (kernel / patches.shape[2])
    inverse_std = ((spread * kernel).sum(1, keepdim=True).clamp(min=0) + _EPS).rsqrt()
    patches = F.pad(patches, (0, 0, 0, 1), value=1)
    folded = torch.cat([kernel * (scale * inverse_std), shift.expand(len(images), 1, -1)], dim=1)
    active = torch.bmm(patches.mT, folded).relu_().view(len(images), 4, height, width, -1)
    return active.sum(1).permute(1, 2, 0, 3), patches, spread, inverse_std, active


def _first_block_back(gradient: Tensor, kept: Sequence[Tensor], weights: _Weights, totals: _Weights) -> None:
    patches, spread, inverse_std, active = kept
    gradient = _through_relu(gradient.permute(2, 0, 1, 3)[:, None], active)
    folded = torch.bmm(patches, gradient.flatten(1, 3))
    along = (folded[:, :-1] * weights.kernels[0]).sum(1, keepdim=True) * inverse_std
    totals.kernels[0] += (weights.scales[0] * inverse_std * (folded[:, :-1] - along * inverse_std * spread)).sum(0)
    totals.scales[0] += along.sum((0, 1))
    totals.shifts[0] += folded[:, -1].sum(0)


def _through_relu(gradient: Tensor, active: Tensor) -> Tensor:
    """Overwrites `active`, which is still in cache."""
    if torch.compiler.is_compiling():
        return gradient * (active > 0)
    return _aten.threshold_backward.grad_input(gradient.expand_as(active), active, 0, grad_input=active)


def _block(x: Tensor, maps: Winograd, kernel: Tensor, scale: Tensor, shift: Tensor) -> tuple[Tensor, ...]:
    """The output, then what the backward pass needs. Instance norm is batch norm of (pixels, N * C)."""
    height, width, count, _ = x.shape
    tiles = maps.spread(x)
    raw = (maps.output @ torch.bmm(tiles, kernel.mT).flatten(1)).view(height * width, -1)
    scale = scale.repeat(count)
    normal, mean, inverse_std = torch.native_batch_norm(raw, scale, shift.repeat(count), None, None, True, 0, _EPS)
    active = normal.relu_().view(4, 2, 2, height // 4, width // 4, count, -1)
    pooled = active.sum(0).permute(2, 0, 3, 1, 4, 5).reshape(height // 2, width // 2, count, -1)
    return pooled, tiles, raw, scale, mean, inverse_std, active


def _block_back(
    gradient: Tensor, kept: Sequence[Tensor], maps: Winograd, index: int, weights: _Weights, totals: _Weights
) -> Tensor:
    tiles, raw, scale, mean, inverse_std, active = kept
    count, channels = gradient.shape[2:]
    gradient = gradient.unflatten(1, (-1, 2)).unflatten(0, (-1, 2)).permute(1, 3, 0, 2, 4, 5)
    gradient = _through_relu(gradient, active).reshape(raw.shape)
    gradient, scales, shifts = _aten.native_batch_norm_backward(
        gradient, raw, scale, None, None, mean, inverse_std, True, _EPS, [True] * 3
    )
    gradient = (maps.output.T @ gradient.view(16, -1)).view(36, -1, channels)
    totals.kernels[index].baddbmm_(gradient.mT, tiles)
    totals.scales[index] += scales.view(count, -1).sum(0)
    totals.shifts[index] += shifts.view(count, -1).sum(0)
    return maps.gather(torch.bmm(gradient, weights.kernels[index]))


def _forward(
    images: Tensor, padding: int, maps: Sequence[Winograd], weights: _Weights
) -> tuple[Tensor, list[Sequence[Tensor]]]:
    """The last feature map, and what each block's backward pass needs."""
    x, *first = _first_block(images, padding, weights.kernels[0], weights.scales[0], weights.shifts[0])
    kept: list[Sequence[Tensor]] = [first]
    for index in (1, 2):
        x, *more = _block(x, maps[index - 1], weights.kernels[index], weights.scales[index], weights.shifts[index])
        kept.append(more)
    return x.permute(2, 3, 0, 1), kept


def _add_gradient(
    images: Tensor, labels: Tensor, padding: int, maps: Sequence[Winograd], weights: _Weights, totals: _Weights
) -> Tensor:
    """Add the gradient of the summed cross-entropy to `totals`, and return the logits."""
    last, kept = _forward(images, padding, maps, weights)
    features = last.flatten(1)
    logits = F.linear(features, weights.head, weights.head_bias)
    targets = labels if labels.ndim == 2 else labels[:, None] == torch.arange(logits.shape[1])
    error = logits.softmax(1) - targets.to(logits.dtype)
    totals.head.addmm_(error.T, features)
    totals.head_bias.add_(error.sum(0))
    gradient = (error @ weights.head).view(last.shape).permute(2, 3, 0, 1).contiguous()
    for index in (2, 1):
        gradient = _block_back(gradient, kept.pop(), maps[index - 1], index, weights, totals)
    _first_block_back(gradient, kept.pop(), weights, totals)
    return logits


@functools.cache
def _maps(height: int, width: int, dtype: torch.dtype) -> list[Winograd]:
    return [Winograd.of(height // shrunk, width // shrunk, dtype) for shrunk in (2, 4)]


@functools.cache
def _compiled() -> Callable[..., Tensor]:
    return torch.compile(_add_gradient, dynamic=False)


def first_map(network: nn.Module, shape: Sequence[int]) -> tuple[int, int, int]:
    """The first convolution's padding, and the size of its output."""
    padding = int(cast(nn.Conv2d, next(network.children())).padding[0])
    return padding, shape[1] + 2 * padding - 2, shape[2] + 2 * padding - 2


def has_whole_tiles(network: nn.Module, shape: Sequence[int], device: torch.device) -> bool:
    """Whether this is the ConvNet on a CPU, with all three pools, and images of `shape` give whole tiles."""
    if [type(layer) for layer in network.children()] != _LAYERS or device.type != "cpu":
        return False
    return all(side % 16 == 0 and 32 <= side <= _LARGEST_SIDE for side in first_map(network, shape)[1:])


class Unrolled:
    """A ConvNet at its present weights, for images of `shape`."""

    in_c = False

    @staticmethod
    def fits(network: nn.Module, shape: Sequence[int], device: torch.device) -> bool:
        return has_whole_tiles(network, shape, device) and len(next(network.parameters())) >= _WIDTH

    @torch.no_grad()
    def __init__(self, network: nn.Module, shape: Sequence[int]) -> None:
        *blocks, head, head_bias = (parameter.detach() for parameter in network.parameters())
        (first, *kernels), scales, shifts = blocks[0::4], blocks[2::4], blocks[3::4]
        self.padding, height, width = first_map(network, shape)
        self.maps = _maps(height, width, head.dtype)
        self.weights = _Weights(
            [first.flatten(1).T.contiguous(), *map(self.maps[0].spread_kernel, kernels)],
            [scale / 4 for scale in scales],
            [shift / 4 for shift in shifts],
            head,
            head_bias,
        )

    @torch.no_grad()
    def features(self, images: Tensor) -> Tensor:
        """What the last layer is given."""
        return _forward(images, self.padding, self.maps, self.weights)[0].flatten(1)

    @torch.no_grad()
    def gradients(self, images: Tensor, labels: Tensor, chunk: int, compiled: bool) -> tuple[list[Tensor], Tensor]:
        """Each parameter's gradient of the mean cross-entropy, and the logits."""
        *lists, head, head_bias = self.weights
        kernels, scales, shifts = ([torch.zeros_like(each) for each in weights] for weights in lists)
        totals = _Weights(kernels, scales, shifts, torch.zeros_like(head), torch.zeros_like(head_bias))
        logits = []
        for x, y in zip(images.split(chunk), labels.split(chunk), strict=True):
            add = _compiled() if compiled and len(x) == chunk else _add_gradient
            logits.append(add(x, y, self.padding, self.maps, self.weights, totals))

        kernels = [kernels[0].T.unflatten(1, (-1, 3, 3)).contiguous(), *map(self.maps[0].gather_kernel, kernels[1:])]
        gradients = []
        for kernel, scale, shift in zip(kernels, scales, shifts, strict=True):
            gradients += [kernel, torch.zeros_like(shift), scale / 4, shift / 4]
        return [each.div_(len(images)) for each in (*gradients, totals.head, totals.head_bias)], torch.cat(logits)
