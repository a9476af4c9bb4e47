"""BatchNorm with the statistics of each image's own domain, in one pass and with one copy of the weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from plugin_vdp._plus.backbone import norms_with_statistics, stored_statistics
from plugin_vdp._plus.frozen.tables import Tables


class DomainStatistics(Tables):
    """Runs a model. `statistics` has an item for each place, which is empty for the model's own."""

    scales: Tensor
    shifts: Tensor

    def __init__(self, model: nn.Module, statistics: Sequence[Tensor]) -> None:
        layers = norms_with_statistics(model)
        stored = stored_statistics(layers)
        mean, variance = torch.stack([each if len(each) else stored for each in statistics]).unbind(1)
        eps, weight, bias = (
            torch.cat([_per_channel(layer, name, default) for layer in layers])
            for name, default in (("eps", 0), ("weight", 1), ("bias", 0))
        )
        scales = weight / (variance + eps).sqrt()
        super().__init__(scales=scales, shifts=bias - mean * scales)

    def forward(self, model: nn.Module, images: Tensor, places: Tensor) -> Tensor:
        layers = norms_with_statistics(model)
        widths = [layer.num_features for layer in layers]
        scales, shifts = (table.index_select(0, places).split(widths, dim=1) for table in (self.scales, self.shifts))
        with _PerImage({id(layer.running_mean): each for layer, *each in zip(layers, scales, shifts, strict=True)}):
            return model(images)


class _PerImage(TorchFunctionMode):
    """A mode belongs to one thread and changes no layer. It also reaches a subclass with a `forward` of its own."""

    def __init__(self, by_layer: dict[int, list[Tensor]]) -> None:
        super().__init__()
        self.by_layer = by_layer

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.batch_norm or id(args[1]) not in self.by_layer:
            return func(*args, **kwargs or {})
        features, (scale, shift) = args[0], self.by_layer[id(args[1])]
        images, channels = scale.shape
        shape = (images, channels, *[1] * (features.ndim - 2))
        scale, shift = scale.to(features.dtype).reshape(shape), shift.to(features.dtype).reshape(shape)
        if features.shape[0] != images:  # the model has put each image's tokens or crops in the batch
            scale, shift = (each.repeat_interleave(features.shape[0] // images, dim=0) for each in (scale, shift))
        return features * scale + shift


def use_statistics(model: nn.Module, statistics: Tensor) -> None:
    """Make them the model's own, which a runtime then folds into the convolutions."""
    layers = norms_with_statistics(model)
    for layer, own in zip(layers, statistics.split([layer.num_features for layer in layers], dim=1), strict=True):
        layer.running_mean, layer.running_var = (row.to(layer.running_mean, copy=True) for row in own)


def _per_channel(layer: Any, name: str, default: float) -> Tensor:
    value = getattr(layer, name)
    return torch.zeros_like(layer.running_mean, dtype=torch.float32) + (default if value is None else value)
