"""Refits the early convolutions in closed form, so that faulty images give the outputs that clean ones gave."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from plugin_vdp._plus.correction import Correction
from plugin_vdp._plus.rounds import Work

_DEPTH = 0.7  # of the convolutions, from the first. Later ones have too few positions for their many weights
_MAX_INPUTS, _MAX_VALUES = 1500, 2**24  # of one output; and in all the layers' Gram matrices, which take 64 MB
_POSITIONS = 2**15  # that a layer is fitted on, over all the images
_MAX_PAIRS, _MAX_HELD = 64, 2**25  # in one pass; and the values of its outputs and patches, which take 128 MB
# The penalty towards the present weights, in the inputs' variance: its floor, and its factor on inputs per position.
_MIN_PENALTY, _PENALTY = 0.003, 4
_MAX_VARIANCE_GAIN = 4
_GROWTH = 1.5  # the weights are solved for whenever there are this many times as many images


class _Done(BaseException):
    """Ends a pass after the last layer that is refitted. It is no `Exception`, which a model might catch."""


def refit(model: Any, clean: Tensor, faulty: Tensor, piece: int, generator: Generator) -> Work[dict[str, Tensor]]:
    """Weights and biases, by their names in the model; none if it has no convolution to refit.

    It takes the pairs a few at a time, so its memory does not grow with their number. Each layer is solved before the
    faulty images pass it, so later layers learn what earlier ones have left.
    """
    yield 1
    if not (layers := {name: _Regression(layer) for name, layer in _convolutions(model, clean[:1]).items()}):
        return {}
    tensors = {f"{name}.{key}": value for name, own in layers.items() for key, value in own.tensors.items()}
    size, solved = _pairs_in_a_pass([own.layer for own in layers.values()], len(clean), piece), 0
    for start in range(0, len(clean), size):
        end = min(start + size, len(clean))
        yield 2 * (end - start)
        positions = math.ceil(_POSITIONS * (end - start) / len(clean))
        with _watching(layers, partial(_Regression.note, count=positions, generator=generator), before=False):
            model(clean[start:end].to(model.mean))
        if solve := end == len(clean) or end >= _GROWTH * solved:
            solved = end
        # The earlier pairs met worse weights in the layers before, so they count less.
        with _watching(layers, partial(_Regression.fit, weight=end / len(clean), solve=solve), before=True):
            Correction(tensors=tensors).predict(model, faulty[start:end].to(model.mean))
    return {name: value.float() for name, value in tensors.items()}


def _pairs_in_a_pass(layers: list[nn.Conv2d], pairs: int, piece: int) -> int:
    """For each position, all the layers' clean outputs are held at once, and one layer's patch."""
    held = sum(layer.out_channels for layer in layers) + max(layer.groups * layer.weight[0].numel() for layer in layers)
    return max(min(piece // 2, _MAX_PAIRS, _MAX_HELD * pairs // (held * _POSITIONS)), 1)


@contextmanager
def _watching(layers: dict[str, "_Regression"], watch: Callable[..., None], *, before: bool) -> Iterator[None]:
    """Shows each layer's input `before` it runs, or else its input and output. A pass ends at the last of them."""
    *_, last = layers.values()

    def hook(own: _Regression, _: nn.Module, inputs: tuple[Tensor, ...], *output: Tensor) -> None:
        watch(own, inputs[0], *output)
        if own is last:
            raise _Done

    with ExitStack() as hooks, suppress(_Done):
        for own in layers.values():
            register: Any = own.layer.register_forward_pre_hook if before else own.layer.register_forward_hook
            hooks.enter_context(register(partial(hook, own)))
        yield


class _Regression:
    """Ridge regression from a convolution's patches, x, to its outputs, y, for each group of its channels."""

    def __init__(self, layer: nn.Conv2d) -> None:
        self.layer = layer
        self.original = weight = layer.weight.detach()
        bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach().clone()
        self.tensors = {"weight": weight.clone(), "bias": bias}  # solving writes to them, in the middle of a pass
        self.sums: list[Any] = [0] * 6  # weighted: of 1, x, y, y squared, and the products of x with x and with y
        self.rows = 0
        self.noted: tuple[torch.Size, list[Tensor], Tensor] | None = None

    def note(self, features: Tensor, output: Tensor, count: int, generator: Generator) -> None:
        """Keep the clean `output` at `count` positions: one in each stretch, so that none comes twice."""
        shape = torch.Size([len(output), *output.shape[2:]])
        if not (count := min(count, shape.numel())):
            return
        starts = torch.arange(count + 1, device="cpu") * shape.numel() // count
        places = starts[:-1] + torch.randint(2**30, (count,), generator=generator, device="cpu") % starts.diff()
        positions = image, down, across = [each.to(output.device) for each in torch.unravel_index(places, shape)]
        y = output[image, :, down, across].float().unflatten(1, (self.layer.groups, -1)).transpose(0, 1)
        self.noted = features.shape, positions, y

    def fit(self, features: Tensor, weight: float, solve: bool) -> None:
        """Add the faulty `features` at those positions. A detector's head may get other boxes, which make no pairs."""
        noted, self.noted = self.noted, None
        if noted is None or noted[0] != features.shape:
            return
        _, positions, y = noted
        x = _patches(self.layer, features, *positions).float()
        sums = [each.sum(1, keepdim=True) for each in (x, y, y.square())]
        terms: list[Any] = [x.shape[1], *sums, x.mT @ x, x.mT @ y]
        self.sums = [total + weight * term for total, term in zip(self.sums, terms, strict=True)]
        self.rows += x.shape[1]
        if solve:
            self._solve()

    def _solve(self) -> None:
        """The bias is not penalised. If there is no finite solution, the tensors stay as they are."""
        x, y, yy, xx, xy = (each / self.sums[0] for each in self.sums[1:])  # the means
        covariance, cross_covariance = xx - x.mT @ x, xy - x.mT @ y
        groups, inputs, outputs = cross_covariance.shape
        original = self.original.float().movedim(1, 3).reshape(groups, outputs, inputs).mT
        # Some of the mean square counts too: a covariance far below it is only rounding.
        variance = covariance.diagonal(0, 1, 2).mean(1)[:, None, None] + 1e-4 * x.square().mean(2, keepdim=True)
        penalty = variance * (_MIN_PENALTY + _PENALTY * inputs / self.rows) + 1e-12
        # On the CPU, since not every device has Cholesky's factorisation.
        root, failed = torch.linalg.cholesky_ex((covariance + penalty * torch.eye(inputs, device=x.device)).cpu())
        weights = torch.cholesky_solve((cross_covariance + penalty * original).cpu(), root).to(x.device)
        # A regression shrinks its outputs, and the later layers expect their variance.
        wanted, found = yy - y.square(), (covariance @ weights * weights).sum(1, keepdim=True)
        weights *= ((wanted + 1e-12) / (found + 1e-12)).clamp(1, _MAX_VARIANCE_GAIN).sqrt()
        if not failed.any() and weights.isfinite().all():
            channels_last = self.tensors["weight"].movedim(1, 3)
            channels_last.copy_(weights.mT.reshape(channels_last.shape))
            self.tensors["bias"].copy_((y - x @ weights).flatten())


def _convolutions(model: Any, image: Tensor) -> dict[str, nn.Conv2d]:
    """The plain ones that run once, in their order, as far as the limits allow.

    One that standardises or normalises its weights, or pads for itself, is not the linear map that is fitted.
    """
    names = {layer: name for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d)}
    calls = Counter[Any]()
    with ExitStack() as hooks:
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(lambda layer, *_: calls.update([layer])))
        model(image.to(model.mean))
    chosen, values = {}, 0
    for layer in [*calls][: math.ceil(_DEPTH * len(calls))]:
        inputs = layer.weight[0].numel()
        if inputs > _MAX_INPUTS or (values := values + layer.groups * inputs**2) > _MAX_VALUES:
            break
        is_plain = type(layer).forward is nn.Conv2d.forward and "weight" in dict(layer.named_parameters(recurse=False))
        if is_plain and calls[layer] == 1:
            chosen[names[layer]] = layer
    return chosen


def _padding(layer: nn.Conv2d) -> list[int]:
    """Left, right, top and bottom."""
    if layer.padding == "same":
        totals = [step * (size - 1) for size, step in zip(layer.kernel_size, layer.dilation, strict=True)]
    else:
        totals = [0, 0] if layer.padding == "valid" else [2 * int(each) for each in layer.padding]
    return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]


def _patches(layer: nn.Conv2d, features: Tensor, image: Tensor, down: Tensor, across: Tensor) -> Tensor:
    """What the layer reads for these positions of its output: (groups, positions, kernel x channels of a group)."""
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    pixels = F.pad(features, _padding(layer), mode).permute(0, 2, 3, 1)  # a pixel's channels are copied at once
    height, width = pixels.shape[1:3]
    rows, columns = (
        step * torch.arange(size, device=down.device)
        for size, step in zip(layer.kernel_size, layer.dilation, strict=True)
    )
    corners = (image * height + down * layer.stride[0]) * width + across * layer.stride[1]
    found = pixels.flatten(0, 2).index_select(0, (corners[:, None, None] + rows[:, None] * width + columns).flatten())
    return found.view(len(corners), len(rows) * len(columns), layer.groups, -1).permute(2, 0, 1, 3).flatten(2)
