"""A smoother gradient through ReLU and max pooling. The features themselves are unchanged.

The exact gradient follows the few units that happen to be on, which is particular to one network.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_STEEPNESS = 3.0  # of the slope that replaces ReLU's step, per root mean square of an image's activations


class SoftBackward(TorchFunctionMode):
    """Changes the graph that is built within it, in this thread alone. Other layers keep their exact gradient."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], Tensor) and args[0].requires_grad and args[0].ndim > 1:
            if func in (F.relu, torch.relu, Tensor.relu):
                return _SoftReLU.apply(args[0], kwargs.get("inplace", False))
            if func in (torch.relu_, Tensor.relu_):
                return _SoftReLU.apply(args[0], True)
            if func is F.max_pool2d:
                return _max_pool(*args, **kwargs)
        return func(*args, **kwargs)


class _SoftReLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, inplace: bool) -> Tensor:
        rms = torch.linalg.vector_norm(x, dim=tuple(range(1, x.ndim)), keepdim=True) / x[0].numel() ** 0.5
        ctx.save_for_backward((x * (_STEEPNESS / rms.clamp(min=1e-12))).sigmoid_())
        if inplace:
            ctx.mark_dirty(x)
        return x.relu_() if inplace else x.relu()

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, None]:
        return slope * ctx.saved_tensors[0], None


def _max_pool(
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    **_: Any,
) -> Tensor:
    """The maximum, with the gradient of the mean."""
    if dilation not in (1, (1, 1), [1, 1]):  # no mean has such a window
        return F.max_pool2d(x, kernel_size, stride, padding, dilation, ceil_mode)
    mean = F.avg_pool2d(x, kernel_size, stride or kernel_size, padding, ceil_mode)
    return F.max_pool2d(x.detach(), kernel_size, stride, padding, dilation, ceil_mode) + (mean - mean.detach())
