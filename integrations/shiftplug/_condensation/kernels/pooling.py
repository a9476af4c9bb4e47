"""Average pooling that is quick on a CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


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
        return _Halve.apply(x) if x.is_cpu and even and not torch.compiler.is_compiling() else F.avg_pool2d(x, 2)
