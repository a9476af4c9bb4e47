"""What a frame is compared by: the model's last features, and the image statistics."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from plugin_vdp._plus.scores import centred
from shiftplug.toolkit import crop_size, image_statistics, middle_crop, usual_std, without_autocast

_LATE_LAYERS = 4


def statistics_of(images: Tensor) -> Tensor:
    """The image statistics of their middles, in usual standard deviations."""
    with without_autocast(images.device):
        rows = image_statistics(middle_crop(images, crop_size(images.shape[2:], dense=True)).float())
    return rows / usual_std(rows.shape[1], rows.device)


def features_and_output(model: Any, images: Tensor, statistics: Tensor, last_layer: bool) -> tuple[list[Tensor], Any]:
    """From one pass: the parts of the features, and the logits or boxes.

    They are the input of the `last_layer`; and how each channel of the last few convolutions varies over the image,
    which pooling has lost. Without such a layer, they are the image `statistics`, and a classifier's logits.
    """
    if not last_layer:
        output = model(images)
        return [statistics, centred(output)] if model.task.name == "classification" else [statistics], output
    layers = [each for each in model.modules() if isinstance(each, nn.Conv2d | nn.Linear)]
    late = [each for each in layers[len(layers) // 2 :] if max(getattr(each, "kernel_size", [1])) > 1]
    spreads: dict[nn.Module, Tensor] = {}

    def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if inputs and inputs[0].shape[0] == images.shape[0]:
            maps = inputs[0].float().flatten(2)
            spreads[layer] = (maps - maps.mean(2, keepdim=True)).square().mean(2).sqrt()  # faster than `std`

    with ExitStack() as hooks:
        for layer in late[-_LATE_LAYERS:]:
            hooks.enter_context(layer.register_forward_pre_hook(note))
        last, logits = model.features_and_logits(images)
    return [last.float(), *spreads.values()], logits


@dataclass(frozen=True)
class Scaler:
    """Joins the parts of the features, so that each counts the same, and a row has a length of at most 1."""

    centre: Tensor
    lengths: Tensor  # the usual one of each part, about its centre

    @classmethod
    def fit(cls, parts: list[Tensor]) -> "Scaler":
        lengths = torch.stack([part.var(0, correction=0).sum().sqrt() for part in parts])
        return cls(torch.cat(parts, dim=1).mean(0), lengths.clamp(min=1e-6))

    def __call__(self, parts: list[Tensor]) -> Tensor:
        rows = torch.cat(parts, dim=1)
        pieces = (rows - self.centre.to(rows)).split([part.shape[1] for part in parts], dim=1)
        pairs = zip(pieces, self.lengths.to(rows).unbind(), strict=True)
        scaled = [piece / piece.norm(dim=1, keepdim=True).maximum(usual) for piece, usual in pairs]
        return torch.cat(scaled, dim=1) / len(parts) ** 0.5
