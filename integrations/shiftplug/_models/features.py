"""The features that a classifier's last layer is given."""

from contextlib import ExitStack

from torch import Tensor, nn


def features_and_logits(network: nn.Module, images: Tensor) -> tuple[Tensor | None, Tensor]:
    """From one pass: the input of the last `nn.Linear` that gave the logits, or None if none did; and the logits."""
    last: dict[int, Tensor] = {}  # by the width of the output, since an auxiliary head may run after the classifier

    def note(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if inputs and output.numel() == len(images) * output.shape[-1]:
            last[output.shape[-1]] = inputs[0]

    with ExitStack() as hooks:
        for layer in network.modules():
            if isinstance(layer, nn.Linear):
                hooks.enter_context(layer.register_forward_hook(note))
        logits = network(images)
    form = getattr(network, "output_form", None)
    features = last.get(1 if form is not None and form.binary else logits.shape[1])
    return None if features is None else features.reshape(len(images), -1), logits
