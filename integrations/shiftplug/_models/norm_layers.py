"""Norm layers: BatchNorm on the statistics of the test batch, and the affine weights that baselines train."""

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

_NORMS = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)  # the first is BatchNorm and InstanceNorm


def norm_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Find what Tent and its kin train.

    Args:
        model: Any module.

    Returns:
        The weights and biases of its BatchNorm, InstanceNorm, LayerNorm, GroupNorm and RMSNorm layers, each once.

    Example:
        >>> [tuple(weight.shape) for weight in norm_parameters(torch.nn.GroupNorm(2, 6))]
        [(6,), (6,)]
    """
    layers = (module for module in model.modules() if isinstance(module, _NORMS))
    return list(dict.fromkeys(parameter for layer in layers for parameter in layer.parameters(recurse=False)))


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    """Find the BatchNorm layers.

    Args:
        model: Any module.

    Returns:
        Its BatchNorm layers of any dimension, in the order of `model.modules()`.

    Example:
        >>> [type(layer).__name__ for layer in batch_norms(model)]
        ['BatchNorm2d', 'BatchNorm1d']
    """
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


def use_batch_statistics(model: nn.Module) -> int:
    """Make each BatchNorm layer use the statistics of the batch, even in eval mode.

    The stored statistics are kept, and never updated. A layer falls back on them when it is given a single
    value a channel, which has no variance: that is how a batch of one passes through `BatchNorm1d`.

    Args:
        model: It is changed in place, so give a method's own copy, `self.model`.

    Returns:
        The number of BatchNorm layers.

    Example:
        >>> use_batch_statistics(model)
        2
    """
    layers = batch_norms(model)
    for layer in layers:
        layer.track_running_stats = False
        layer.register_forward_pre_hook(_choose_statistics)
    return len(layers)


def _choose_statistics(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    layer.training = inputs[0].numel() > inputs[0].shape[1]
