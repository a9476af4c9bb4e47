"""The frozen model, run under other BatchNorm statistics, and measured against those of its source data."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from shiftplug import ShiftplugError

Watch = Callable[[int, Tensor], None]  # a layer's index, and its features with the channels second


class _Moments(torch.autograd.Function):
    """Each channel's mean and variance, as two rows."""

    @staticmethod
    def forward(ctx: Any, features: Tensor) -> Tensor:
        rows = features.reshape(*features.shape[:2], -1)
        mean = rows.mean(2).mean(0)
        square = torch.linalg.vector_norm(rows, dim=2).square().mean(0) / rows.shape[2]
        ctx.save_for_backward(features, mean)
        return torch.stack([mean, (square - mean.square()).clamp(min=0)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        features, mean = ctx.saved_tensors
        by_mean, by_variance = gradient * (features.shape[1] / features.numel())
        shape = (-1, *[1] * (features.ndim - 2))
        return (features * (2 * by_variance).view(shape)).add_((by_mean - 2 * by_variance * mean).view(shape))


def moments(features: Tensor) -> Tensor:
    return _Moments.apply(features.float())


class Backbone:
    """Statistics are two rows, of means and variances, with the channels of every watched layer side by side.

    The watched layers are the BatchNorm layers. In a model that has none they are the convolutions and linear layers,
    whose outputs are what BatchNorm would be given.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
        self.norms = [m for m in model.modules() if isinstance(m, _BatchNorm) and m.running_mean is not None]
        self.layers: list[Any] = [*self.norms] or [m for m in model.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
        if not self.layers:
            raise ShiftplugError("vdp-plus finds no BatchNorm, Conv2d or Linear layer to watch; is the model scripted?")
        self.widths = [layer.num_features if self.norms else len(layer.weight) for layer in self.layers]

    def stored(self) -> Tensor:
        """BatchNorm's own statistics. Without it, those of standardised features."""
        if not self.norms:
            return torch.tensor([[0.0], [1.0]]).repeat(1, sum(self.widths)).to(self.layers[0].weight.device)
        return torch.cat([torch.stack([m.running_mean, m.running_var]) for m in self.layers], dim=1).float()

    def calibrated(self, clean: Tensor) -> Tensor:
        """The statistics of clean images, as the model meets them."""
        chunks = clean.split(16)
        each = torch.stack([self._measure(chunk) for chunk in chunks])
        shares = each.new_tensor([len(chunk) / len(clean) for chunk in chunks])
        mean = shares @ each[:, 0]
        return torch.stack([mean, shares @ (each[:, 1] + (each[:, 0] - mean).square())])

    def _measure(self, images: Tensor) -> Tensor:
        found = list(self.stored().split(self.widths, dim=1))
        with self._watched(lambda index, features: found.__setitem__(index, moments(features))):
            self._run(images)
        return torch.cat(found, dim=1)

    def run_with_statistics(self, images: Tensor, statistics: Tensor) -> Tensor:
        """The logits when BatchNorm uses `statistics`."""
        with self._watched(None):
            for layer, own in zip(self.norms, statistics.split(self.widths, dim=1), strict=False):
                _use(layer, own)
            return self._run(images)

    def blended(self, images: Tensor, share: float, depth: float = 1.0) -> tuple[Tensor, Tensor]:
        """The logits, and the statistics that gave them, when the batch's own have `share` and the stored the rest.

        Only the first `depth` of the layers are blended.
        """
        used = list(self.stored().split(self.widths, dim=1))

        def blend(index: int, features: Tensor) -> None:
            if index < depth * len(self.norms):
                used[index] = used[index].lerp(moments(features), share)
                _use(self.layers[index], used[index])

        with self._watched(blend if share else None):
            return self._run(images), torch.cat(used, dim=1)

    def aligned(
        self, images: Tensor, reference: Tensor, weigh: Callable[[float], float], *, own: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The logits, and the layers' mean distance from `reference`. `own` runs on the batch's statistics.

        `weigh` gives a layer's weight from its depth, from 0 to 1. One without weight is not measured.
        """
        targets, weights, distances = reference.split(self.widths, dim=1), [], []

        def compare(index: int, features: Tensor) -> None:
            if (weight := weigh((index + 0.5) / len(self.layers))) > 0:
                # A convolution's output, unlike BatchNorm's input, is often changed in place before the backward pass.
                found = moments(features if self.norms else features.clone())
                distances.append(weight * distance(found, targets[index]))
                weights.append(weight)

        with self._watched(compare):
            for layer in self.norms:
                layer.training, layer.track_running_stats = own, False
            logits = self._run(images)
        return logits, sum(distances, reference.new_zeros(())) / (sum(weights) or 1)

    def _run(self, images: Tensor) -> Tensor:
        with self._autocast():
            return self.model(images.to(self.model.get_buffer("mean")))

    @contextmanager
    def autocast_model_only(self) -> Iterator[None]:
        """Keeps a host's autocast for the model alone: half precision would add noise for the prompt to amplify."""
        kind = self.layers[0].running_mean.device.type if self.norms else self.layers[0].weight.device.type
        outer = self._autocast
        self._autocast = partial(torch.autocast, kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        try:
            with torch.autocast(kind, enabled=False):
                yield
        finally:
            self._autocast = outer

    @contextmanager
    def _watched(self, watch: Watch | None) -> Iterator[None]:
        """Shows `watch` each layer's features, and afterwards puts BatchNorm back as it was."""
        kept = [(m.running_mean, m.running_var, m.track_running_stats) for m in self.norms]
        try:
            with ExitStack() as hooks:
                if watch:
                    for index, layer in enumerate(self.layers):
                        hooks.enter_context(_hook(layer, index, watch))
                yield
        finally:
            for layer, own in zip(self.norms, kept, strict=True):
                layer.training = False
                layer.running_mean, layer.running_var, layer.track_running_stats = own


def _hook(layer: nn.Module, index: int, watch: Watch) -> Any:
    if isinstance(layer, _BatchNorm):
        return layer.register_forward_pre_hook(lambda _, inputs: watch(index, inputs[0]))
    if isinstance(layer, nn.Linear):
        return layer.register_forward_hook(
            lambda _, __, output: watch(index, output.reshape(-1, output.shape[-1]).T[None])
        )
    return layer.register_forward_hook(lambda _, __, output: watch(index, output))


def _use(layer: Any, statistics: Tensor) -> None:
    layer.running_mean, layer.running_var = statistics.to(layer.running_mean)


def distance(statistics: Tensor, target: Tensor) -> Tensor:
    """The mean over channels of |shift of the mean, in deviations| + |log ratio of the deviations|."""
    floor = 0.01 * target[1].mean() + 1e-12  # a dead channel would otherwise outweigh the rest
    shift = (statistics[0] - target[0]) * (target[1] + floor).rsqrt()
    stretch = ((statistics[1] + floor) / (target[1] + floor)).log() / 2
    return (shift.abs() + stretch.abs()).mean()
