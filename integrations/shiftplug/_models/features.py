"""Where a network's features are read: before its head, or at its output if it has none."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shiftplug._core.errors import ShiftplugError
from shiftplug._models.deployed.black_box import black_box_format
from shiftplug._models.outputs import OutputForm

Readout = Callable[[Any, Tensor], Tensor]  # from a network and normalised images to features, (N, width)

_OUTPUT_NAMES = ("logits", "image_embeds", "pooler_output", "last_hidden_state")  # the best first
_ENDINGS: Any = (torch.clone, torch.sigmoid, partial(torch.softmax, dim=1), partial(torch.log_softmax, dim=1))


class _Call(NamedTuple):
    layer: nn.Linear
    features: Tensor
    output: Tensor


def _last_linear(network: nn.Module, images: Tensor) -> tuple[_Call | None, Any]:
    """From one pass: the call of the last `nn.Linear` that gave the logits, or None if none did; and the output."""
    last: dict[int, _Call] = {}  # by the width of the output, since an auxiliary head may run after the classifier

    def note(layer: nn.Linear, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if inputs and output.numel() == images.shape[0] * output.shape[-1]:
            last[output.shape[-1]] = _Call(layer, inputs[0], output)

    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(note))
        output = network(images)
    return last.get(1 if _is_binary(network) else output.shape[1]) if isinstance(output, Tensor) else None, output


def _is_binary(network: nn.Module) -> bool:
    return (getattr(network, "output_form", None) or OutputForm()).binary


def features_and_logits(network: nn.Module, images: Tensor) -> tuple[Tensor | None, Tensor]:
    """From one pass: the input of the last `nn.Linear` that gave the logits, or None if none did; and the logits."""
    call, logits = _last_linear(network, images)  # neither takes `len(images)`, which would fix an export's batch size
    return None if call is None else call.features.reshape(images.shape[0], -1), logits


@torch.no_grad()
def head_bias(network: nn.Module, images: Tensor) -> Tensor:
    """Each class's bias in the last layer. It is 0 if that layer is hidden, or its output is not the logits."""
    call, logits = _last_linear(network, images)
    if call is not None and call.layer.bias is not None:
        form = OutputForm(binary=_is_binary(network))
        own = form.to_logits(call.output.reshape(len(images), -1))
        if own.float().softmax(dim=1).allclose(logits.float().softmax(dim=1), rtol=0.02, atol=1e-6):
            return form.to_logits(call.layer.bias[None])[0].clone()
    return logits.new_zeros(logits.shape[1])


def is_timm_model(network: nn.Module) -> bool:
    return hasattr(network, "pretrained_cfg") and black_box_format(network) is None


def find_readout(network: nn.Module, images: Tensor) -> Readout:
    """For a backbone, which may have any head or none. It takes at most one pass on `images`."""
    if is_timm_model(network) and hasattr(network, "forward_head"):
        return _timm_features
    head = None if black_box_format(network) else _find_head(network, images)
    return _output_features if head is None else partial(_head_input, head)


def _timm_features(network: Any, images: Tensor) -> Tensor:
    return _pooled(network.forward_head(network.forward_features(images), pre_logits=True), network)


def _output_features(network: nn.Module, images: Tensor) -> Tensor:
    output = _main_tensor(_call(network, images))
    has_class_token = _is_from_transformers(network) and hasattr(getattr(network, "embeddings", None), "cls_token")
    if output.ndim == 3 and has_class_token:
        return output[:, 0]
    return _pooled(output, network) if output.ndim > 1 else output.reshape(len(images), -1)  # after a `.squeeze()`


def _head_input(name: str, network: nn.Module, images: Tensor) -> Tensor:
    """By the head's name, so that it also fits a copy of the network."""
    given: list[Tensor] = []
    head = network.get_submodule(name)
    with head.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0])):
        _call(network, images)
    return given[-1].mean((2, 3)) if isinstance(head, nn.Conv2d) else given[-1].reshape(len(images), -1)


def _is_from_transformers(network: nn.Module) -> bool:
    return type(network).__module__.startswith("transformers.")


def _call(network: nn.Module, images: Tensor) -> Any:
    """A Hugging Face ViT takes another size than its own only when it is told to."""
    if _is_from_transformers(network) and "interpolate_pos_encoding" in inspect.signature(network.forward).parameters:
        return network(images, interpolate_pos_encoding=True)
    return network(images)


def _main_tensor(output: Any) -> Tensor:
    if isinstance(output, Mapping) and output:
        named = (output[name] for name in _OUTPUT_NAMES if output.get(name) is not None)
        return _main_tensor(next(named, list(output.values())))
    if isinstance(output, tuple | list) and output:
        are_maps = all(isinstance(each, Tensor) and each.ndim == 4 for each in output)
        return _main_tensor(output[-1 if are_maps else 0])  # the deepest of a pyramid; logits come before extras
    if not (isinstance(output, Tensor) and output.is_floating_point() and output.ndim <= 4):
        got = f"{output.dtype} of shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        raise ShiftplugError(f"a backbone must return floats: rows, tokens or a map for each image, not {got}")
    return output


def _pooled(output: Tensor, network: nn.Module) -> Tensor:
    """The mean over tokens (N, T, C), or over a map (N, C, H, W)."""
    if output.ndim == 4:
        return output.mean((1, 2) if getattr(network, "output_fmt", None) == "NHWC" else (2, 3))  # timm says so
    return output.mean(1) if output.ndim == 3 else output


def _find_head(network: nn.Module, images: Tensor) -> str | None:
    """The linear layer, or 1 x 1 convolution, that gave the output. Its width alone would also match a layer inside."""
    results: list[tuple[str, Tensor]] = []

    def note(name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if inputs and isinstance(layer, nn.Conv2d) and output.ndim == 4:  # SqueezeNet's has a ReLU before the pooling
            results.extend((name, each.mean((2, 3))) for each in (output, output.relu()))
        elif inputs and output.numel() == images.shape[0] * output.shape[-1]:
            results.append((name, output.reshape(len(images), -1).clone()))

    with ExitStack() as hooks:
        for name, layer in network.named_modules():
            is_pointwise = isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1) and layer.bias is not None
            if isinstance(layer, nn.Linear) or is_pointwise:
                hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        output = _main_tensor(_call(network, images))
    if output.numel() != len(images) * math.prod(output.shape[1:2]):  # a map, or tokens
        return None
    output = output.reshape(len(images), -1)
    return next((name for name, logits in reversed(results) if _follows_from(output, logits)), None)


def _follows_from(output: Tensor, logits: Tensor) -> bool:
    """Whether `output` is `logits` after a usual ending, and perhaps a temperature."""
    if output.shape != logits.shape:
        return False
    direction = output / output.norm()
    return any((direction - ended / ended.norm()).norm() < 1e-3 for ended in (end(logits) for end in _ENDINGS))
