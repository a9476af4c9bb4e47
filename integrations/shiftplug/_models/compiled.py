"""Moved."""

from torch import nn

from shiftplug._models.copying import copy_model


def uncompiled_copy(model: nn.Module, copies: object) -> nn.Module:
    return copy_model(model, "a method")
