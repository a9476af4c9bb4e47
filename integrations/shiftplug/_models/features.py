"""The features that a classifier's last layer is given."""

from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shiftplug._models.outputs import OutputForm


class _Call(NamedTuple):
    layer: nn.Linear
    features: Tensor
    output: Tensor


def _last_linear(network: nn.Module, images: Tensor) -> tuple[_Call | None, Tensor]:
    """From one pass: the call of the last `nn.Linear` that gave the logits, or None if none did; and the logits."""
    last: dict[int, _Call] = {}  # by the width of the output, since an auxiliary head may run after the classifier

    def note(layer: nn.Linear, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if inputs and output.numel() == len(images) * output.shape[-1]:
            last[output.shape[-1]] = _Call(layer, inputs[0], output)

    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(note))
        logits = network(images)
    return last.get(1 if _is_binary(network) else logits.shape[1]), logits


def _is_binary(network: nn.Module) -> bool:
    return (getattr(network, "output_form", None) or OutputForm()).binary


def features_and_logits(network: nn.Module, images: Tensor) -> tuple[Tensor | None, Tensor]:
    """From one pass: the input of the last `nn.Linear` that gave the logits, or None if none did; and the logits."""
    call, logits = _last_linear(network, images)
    return None if call is None else call.features.reshape(len(images), -1), logits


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
