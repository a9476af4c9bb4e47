"""The networks of the condensation paper."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shiftplug._errors import ShiftplugError


class _Halve(torch.autograd.Function):
    """2 x 2 average pooling of even sides, as vectorised sums and copies. Differentiable to any order.

    PyTorch's CPU kernel for NCHW is scalar, and takes a fifth of the ConvNet's whole gradient.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        rows = x[..., 0::2, :] + x[..., 1::2, :]
        return (rows[..., 0::2] + rows[..., 1::2]).mul_(0.25)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing to keep: pooling is linear."""

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        share = gradient * 0.25
        rows = torch.stack((share, share), dim=-1).flatten(-2)
        return torch.stack((rows, rows), dim=-2).flatten(-3, -2)


class AveragePool(nn.Module):
    """`nn.AvgPool2d(2)`, but faster on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        even = x.shape[-2] % 2 == x.shape[-1] % 2 == 0
        return _Halve.apply(x) if x.is_cpu and even else F.avg_pool2d(x, 2)


def convnet(shape: tuple[int, int, int], classes: int) -> nn.Module:
    """Three blocks of 3 x 3 convolution, instance norm, ReLU and pooling, then a linear layer.

    No block pools below the 4 x 4 that the paper's images end at. Instance norm over fewer pixels has
    gradients too erratic to match: on 8 x 8 digits, the condensed set then does worse than a random one.
    """
    channels, height, width = shape
    if height * width == 1:
        raise ShiftplugError("convnet needs images of more than one pixel")
    margin = 2 if (height, width) == (28, 28) else 0  # the paper pads MNIST to 32 x 32
    height, width = height + 2 * margin, width + 2 * margin
    layers: list[nn.Module] = []
    for inputs, padding in ((channels, 1 + margin), (128, 1), (128, 1)):
        layers += [nn.Conv2d(inputs, 128, 3, padding=padding), nn.GroupNorm(128, 128), nn.ReLU(inplace=True)]
        if min(height, width) >= 8:
            layers.append(AveragePool())
            height, width = height // 2, width // 2
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * height * width, classes))


NETWORKS: dict[str, Callable[[tuple[int, int, int], int], nn.Module]] = {"convnet": convnet}


def check_arch(arch: str) -> None:
    if arch not in NETWORKS:
        raise ShiftplugError(f"unknown architecture {arch!r}; architectures: {', '.join(NETWORKS)}")


def build_network(arch: str, shape: tuple[int, int, int], classes: int) -> nn.Module:
    """A freshly initialised network for normalised images of `shape` (C, H, W)."""
    check_arch(arch)
    return NETWORKS[arch](shape, classes)
