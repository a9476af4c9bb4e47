"""BatchNorm on the statistics of the test batch."""

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def use_batch_statistics(model: nn.Module) -> int:
    """Make each BatchNorm layer of `model` use the batch's statistics, and return how many there are.

    The stored statistics are kept, and never updated. A layer falls back on them when it is given a single
    value a channel, which has no variance: that is how a batch of one passes through `BatchNorm1d`.
    """
    layers = [module for module in model.modules() if isinstance(module, _BatchNorm)]
    for layer in layers:
        layer.track_running_stats = False
        layer.register_forward_pre_hook(_choose_statistics)
    return len(layers)


def _choose_statistics(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    layer.training = inputs[0].numel() > inputs[0].shape[1]
