"""Norm layers: BatchNorm on the statistics of the test batch, and the affine weights that baselines train."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

_NORMS = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)  # the first is BatchNorm and InstanceNorm
_FROZEN_TENSORS = ("weight", "bias", "running_mean", "running_var")


@dataclass
class Measurement:
    """Where a layer leaves the statistics of its next batch."""

    mean: Tensor
    variance: Tensor  # unbiased
    values: int = 0  # in a channel; 0 until the layer has run
    displaced: tuple[dict[str, Any], dict[str, Any]] | None = None  # the layer's own settings and buffers meanwhile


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


def frozen_batch_norms(model: nn.Module) -> list[nn.Module]:
    """torchvision's, and the copy of it that each of transformers' detectors has. They share no base class."""
    return [
        module
        for module in model.modules()
        if any(kind.__name__.endswith("FrozenBatchNorm2d") for kind in type(module).__mro__)
        and not (isinstance(module, _BatchNorm) or module._modules)
        and all(isinstance(getattr(module, name, None), Tensor) for name in _FROZEN_TENSORS)
    ]


def with_stored_statistics(model: nn.Module) -> list[nn.Module]:
    """The BatchNorm layers, frozen or not, that have a `running_mean` and a `running_var`."""
    return [*(layer for layer in batch_norms(model) if layer.running_mean is not None), *frozen_batch_norms(model)]


def epsilon_of(layer: nn.Module) -> float:
    """transformers' frozen layers have theirs in their code."""
    return getattr(layer, "eps", 1e-5)


def thaw_batch_norms(model: nn.Module) -> list[nn.BatchNorm2d]:
    """Put a BatchNorm layer, with the same outputs and the same `state_dict`, in the place of each frozen one.

    Args:
        model: It is changed in place, so give a method's own copy, `self.model`.

    Returns:
        The new layers. Frozen ones are those of torchvision's and transformers' detectors.

    Example:
        >>> from torchvision.ops import FrozenBatchNorm2d
        >>> len(thaw_batch_norms(torch.nn.Sequential(FrozenBatchNorm2d(4))))
        1
    """
    thawed = {}
    for frozen in frozen_batch_norms(model):
        channels = len(cast(Tensor, frozen.running_mean))
        layer = nn.BatchNorm2d(channels, epsilon_of(frozen), affine=False, track_running_stats=False)
        for name in _FROZEN_TENSORS:
            delattr(layer, name)
            layer.register_buffer(name, getattr(frozen, name).detach())
        thawed[frozen] = layer.eval()
    replace_layers(model, thawed)
    return list(thawed.values())


def replace_layers(model: nn.Module, replacements: Mapping[Any, nn.Module]) -> None:
    """Wherever a layer is held, even if that is in several places."""
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if child is not None and child in replacements:
                parent._modules[name] = replacements[child]


def use_batch_statistics(model: nn.Module) -> int:
    """Make each BatchNorm layer use the statistics of the batch, even in eval mode.

    The stored statistics are kept, and never updated. A layer falls back on them when it is given a single
    value a channel, which has no variance: that is how a batch of one passes through `BatchNorm1d`.

    A `Method` notes the statistics of each such layer's first pass in `step`, and `freeze` fixes the layer at them.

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
        layer.register_forward_pre_hook(choose_statistics)
        layer.register_forward_hook(end_measurement)
    return len(layers)


def uses_batch_statistics(layer: nn.Module) -> bool:
    return choose_statistics in layer._forward_pre_hooks.values()


def use_fixed_statistics(layer: _BatchNorm, statistics: Tensor | None) -> None:
    """Undo `use_batch_statistics`. `statistics`, a row of means and one of variances, replace the stored ones."""
    for hooks in (layer._forward_pre_hooks, layer._forward_hooks):
        for key in [key for key, hook in hooks.items() if hook in (choose_statistics, end_measurement)]:
            del hooks[key]
    layer.training, layer.track_running_stats = False, True
    if statistics is not None:
        like = next((each for each in (layer.running_mean, layer.weight) if each is not None), statistics)
        layer.running_mean, layer.running_var = (row.to(like, copy=True) for row in statistics)


def use_stored_statistics(model: nn.Module) -> None:
    """Undo `use_batch_statistics` in each layer that has statistics of its own."""
    for layer in batch_norms(model):
        if layer.running_mean is not None:
            use_fixed_statistics(layer, None)


def measure_next_batch(layer: nn.Module, measurement: Measurement) -> None:
    measurement.values, vars(layer)["_measurement"] = 0, measurement


def choose_statistics(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """BatchNorm's kernel has the statistics anyway, and at a momentum of 1 it writes them into its running ones.

    The tables are written directly, since `nn.Module.__setattr__` is slow.
    """
    settings, values = vars(layer), inputs[0].numel() // inputs[0].shape[1]
    settings["training"] = values > 1
    if values > 1 and (measurement := settings.get("_measurement")) is not None:
        own = {"momentum": settings["momentum"], "track_running_stats": settings["track_running_stats"]}
        measurement.values, measurement.displaced = values, (own, dict(layer._buffers))
        settings.update(momentum=1.0, track_running_stats=True)
        layer._buffers.update(running_mean=measurement.mean, running_var=measurement.variance, num_batches_tracked=None)


def end_measurement(layer: nn.Module, *_: Any) -> None:
    """Give the layer its own statistics back, and measure no more."""
    measurement = vars(layer).pop("_measurement", None)
    if measurement is not None and measurement.displaced is not None:
        vars(layer).update(measurement.displaced[0])
        layer._buffers.update(measurement.displaced[1])
        measurement.displaced = None
