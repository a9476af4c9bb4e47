"""Tells the models that offer only forward passes."""

import torch
from torch import nn

from shiftplug._models.deployed.network import DeployedNetwork


def opaque_format(model: nn.Module) -> str | None:
    """Words to follow "this model is", if gradients do not reach the image or hooks miss its layers."""
    return next(filter(None, map(_format, model.modules())), None)


def _format(layer: nn.Module) -> str | None:
    if isinstance(layer, DeployedNetwork):
        return layer.format
    if isinstance(layer, torch.jit.ScriptModule):
        return "TorchScript"
    return "quantised" if ".quantized" in type(layer).__module__ else None
