"""Hand-written CPU kernels. The rest of shiftplug reaches them through `with_cpu_kernels` alone."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import nn

from shiftplug._condensation.kernels.native import Native
from shiftplug._condensation.kernels.pooling import AveragePool
from shiftplug._condensation.kernels.unrolled import Unrolled

__all__ = ["with_cpu_kernels"]

Network = TypeVar("Network", bound=nn.Module)


def with_cpu_kernels(network: Network) -> Network:
    """Give one of the paper's networks its faster CPU code, in place. Its weights and outputs stay the same.

    Average pooling is replaced by ours. The network also gets `cpu_pass`, by which `Backprop` finds a whole forward
    and backward pass without autograd.
    """
    for parent in list(network.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.AvgPool2d) and layer.kernel_size == layer.stride == 2:
                setattr(parent, name, AveragePool())
    vars(network)["cpu_pass"] = _quickest_pass
    return network


def _quickest_pass(network: nn.Module, shape: Sequence[int], device: torch.device) -> type[Native | Unrolled] | None:
    return next((each for each in (Native, Unrolled) if each.fits(network, shape, device)), None)
