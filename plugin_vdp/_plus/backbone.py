"""The frozen model, run plainly or under other BatchNorm statistics, with its layers' statistics measured."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from plugin_vdp._plus.answers import doubts, joined, unmasked
from shiftplug.toolkit import batch_norms

Watch = Callable[[int, Tensor], None]  # a layer's index, and its features with the channels second

_CPU_CHUNK, _GPU_CHUNK = 2**20, 2**24  # input values in one pass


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


def pooled(first: Tensor, second: Tensor, weight: float) -> Tensor:
    """The statistics of two sets of images together, where the second is `weight` of them."""
    mean, variance = first.lerp(second, weight)
    return torch.stack([mean, variance + weight * (1 - weight) * (first[0] - second[0]).square()])


def chunk_size(images: Tensor) -> int:
    """How many go through the model at once. On a CPU, a few large images at a time are faster than many."""
    return max((_CPU_CHUNK if images.is_cpu else _GPU_CHUNK) // images[0].numel(), 1)


def norms_with_statistics(model: nn.Module) -> list[Any]:
    """The BatchNorm layers that store a mean and a variance."""
    return [layer for layer in batch_norms(model) if layer.running_mean is not None]


def stored_statistics(norms: list[Any]) -> Tensor:
    """A row of means and one of variances, with the channels of all layers side by side."""
    return torch.stack([torch.cat([m.running_mean for m in norms]), torch.cat([m.running_var for m in norms])]).float()


class Backbone:
    """Statistics are two rows, of means and variances, with the channels of every watched layer side by side.

    The watched layers are the BatchNorm layers. In a model that has none they are the convolutions and linear layers,
    whose outputs are what BatchNorm would be given.
    With `logits_only`, or if it has none of those either, no layer is watched.
    `measure` and `blend` give the doubts of masks or boxes in place of logits.
    """

    def __init__(self, model: nn.Module, *, logits_only: bool = False) -> None:
        self.model = model
        self._autocast: Callable[[], AbstractContextManager[Any]] = nullcontext
        modules = [] if logits_only else list(model.modules())
        self.norms = [] if logits_only else norms_with_statistics(model)
        self.layers: list[Any] = [*self.norms] or [m for m in modules if isinstance(m, nn.Conv2d | nn.Linear)]
        self.widths = [layer.num_features if self.norms else len(layer.weight) for layer in self.layers]

    def stored(self) -> Tensor:
        """BatchNorm's own statistics. Without it, those of standardised features."""
        if not self.norms:
            return torch.tensor([[0.0], [1.0]]).repeat(1, sum(self.widths)).to(self._device)
        return stored_statistics(self.norms)

    def calibrated(self, clean: Tensor) -> Tensor:
        """The statistics of clean images, as the model meets them."""
        statistics, count = self.stored(), 0
        for chunk in clean.split(chunk_size(clean)):
            count += len(chunk)
            statistics = pooled(statistics, self.measure(chunk, statistics)[1], len(chunk) / count)
        return statistics

    def logits(self, images: Tensor, statistics: Tensor) -> Any:
        """The logits, or boxes, when BatchNorm uses `statistics`, or its own if that is empty."""
        chunks = images.split(chunk_size(images))
        if not len(statistics):
            return joined([self._run(chunk) for chunk in chunks])
        with self._watched(None):
            for layer, own in zip(self.norms, statistics.split(self.widths, dim=1), strict=False):
                _use(layer, own)
            return joined([self._run(chunk) for chunk in chunks])

    def measure(self, images: Tensor, unmeasured: Tensor, from_depth: float = 0) -> tuple[Tensor, Tensor]:
        """The logits, and the statistics of the images. Layers before `from_depth` keep those of `unmeasured`."""
        if not self.layers:
            return self._logits_or_doubts(images), unmeasured
        found, depths = list(unmeasured.split(self.widths, dim=1)), self.depths()

        def note(index: int, features: Tensor) -> None:
            if depths[index] >= from_depth:
                # A convolution's output, unlike BatchNorm's input, is often changed in place before the backward pass.
                found[index] = moments(features.clone() if features.requires_grad and not self.norms else features)

        with self._watched(note):
            return self._logits_or_doubts(images), torch.cat(found, dim=1)

    def blend(
        self, images: Tensor, earlier: Tensor, weight: float, share: float, depth: float = 1
    ) -> tuple[Tensor, Tensor]:
        """The logits when BatchNorm's statistics are the domain's for `share`, and the domain's statistics.

        Those are the `earlier` ones pooled with these images', which have `weight`. Layers past `depth` are left alone.
        """
        own, stored = list(earlier.split(self.widths, dim=1)), self.stored().split(self.widths, dim=1)

        def use_blend(index: int, features: Tensor) -> None:
            if index < depth * len(self.layers):
                own[index] = pooled(own[index], moments(features), weight)
                _use(self.layers[index], stored[index].lerp(own[index], share))

        with self._watched(use_blend):
            return self._logits_or_doubts(images), torch.cat(own, dim=1)

    def depths(self) -> list[float]:
        """Of each watched layer, from 0 to 1."""
        return [(index + 0.5) / len(self.layers) for index in range(len(self.layers))]

    @property
    def _device(self) -> torch.device:
        return self.model.get_buffer("mean").device

    def _logits_or_doubts(self, images: Tensor) -> Tensor:
        answer = self._run(images)
        return unmasked(answer) if isinstance(answer, Tensor) and answer.ndim == 2 else doubts(answer)

    def _run(self, images: Tensor) -> Any:
        with self._autocast():
            return self.model(images.to(self.model.get_buffer("mean")))

    @contextmanager
    def autocast_model_only(self) -> Iterator[None]:
        """Keeps a host's autocast for the model alone: half precision would add noise for the prompt to amplify."""
        kind = self._device.type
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
        kept = [(m.running_mean, m.running_var) for m in self.norms]
        try:
            with ExitStack() as hooks:
                if watch:
                    for index, layer in enumerate(self.layers):
                        hooks.enter_context(_hook(layer, index, watch))
                yield
        finally:
            for layer, own in zip(self.norms, kept, strict=True):
                layer.running_mean, layer.running_var = own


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
