"""Which of the installed methods suit a model."""

from collections.abc import Sequence

import torch
from torch import nn

from shiftplug._adaptation.evaluation.stream import Stream, try_method
from shiftplug._adaptation.evaluation.sweep import MethodConfig
from shiftplug._core.errors import describe_error


def refusals(configs: Sequence[MethodConfig], model: nn.Module, stream: Stream, device: torch.device) -> dict[str, str]:
    """The reason of each method that cannot be built on `model`, or cannot answer for the stream's first images."""
    found = {}
    for config in configs:
        try:
            try_method(config.build(model, stream.seed, device), stream.samples)
        except Exception as error:
            found[config.name] = describe_error(error)
    return found
