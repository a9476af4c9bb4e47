"""From the name of an architecture to fresh networks of it: the paper's, a library's, or a user's own."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shiftplug._condensation.kernels import with_cpu_kernels
from shiftplug._condensation.networks.paper import NETWORKS, Shape
from shiftplug._core.errors import ShiftplugError, describe_error, one_line
from shiftplug._core.random_state import seeded
from shiftplug._core.records import json_safe
from shiftplug._models.outputs import as_logits
from shiftplug._models.user import call_factory, user_factory

Arch = str | Callable[..., nn.Module]


class ExternalNetwork(nn.Module):
    """Somebody else's network, giving plain logits."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        return as_logits(self.network(images))


def check_arch(arch: Any) -> None:
    """Refuse what can be refused without knowing the images."""
    if isinstance(arch, nn.Module):
        raise ShiftplugError("arch takes a name, or a function that builds a fresh network; not a network itself")
    if not (callable(arch) or (isinstance(arch, str) and (arch in NETWORKS or all(arch.rpartition(":"))))):
        raise ShiftplugError(
            f"unknown architecture {arch!r}; architectures: {', '.join(NETWORKS)}, timm:NAME, torchvision:NAME, "
            "FILE.py:FACTORY or package.module:FACTORY"
        )


def network_factory(arch: Arch, shape: Shape, classes: int) -> Callable[[], nn.Module]:
    """Check an architecture once, and get a function that builds fresh networks of it, never pretrained.

    One that cannot take such images, or has too few outputs, is refused here.

    Args:
        arch: One of the paper's networks, such as "convnet"; "timm:NAME" or "torchvision:NAME"; or a factory, as a
            function or "file.py:factory". It gets `num_classes`, `in_chans` and `in_channels` if it declares them.
        shape: An image's (C, H, W).
        classes: The number of logits.

    Returns:
        A function without arguments. Each network that it gives takes normalised images (N, C, H, W).

    Example:
        >>> fresh = network_factory("mlp", (3, 8, 8), 5)
        >>> fresh()(images).equal(fresh()(images))
        False
    """
    check_arch(arch)
    if isinstance(arch, str) and arch in NETWORKS:
        return partial(_paper_network, arch, shape, classes)
    with seeded(0):
        build = _builder(arch, shape, classes)

        def fresh() -> nn.Module:
            # Copied, since a factory may return the same object every time.
            network = ExternalNetwork(copy.deepcopy(build())).to("cpu", torch.float32)
            if any(map(nn.parameter.is_lazy, network.parameters())):
                _count_outputs(network, arch, shape)
            return network.train()

        network = fresh()
        if (outputs := _count_outputs(network, arch, shape)) < classes:
            raise ShiftplugError(
                f"{json_safe(arch)} has {outputs} outputs, and the data has {classes} classes; let it take num_classes"
            )
    if not any(parameter.requires_grad for parameter in network.parameters()):
        raise ShiftplugError(f"{json_safe(arch)} has no weights to train")
    return fresh


def build_network(arch: Arch, shape: Shape, classes: int) -> nn.Module:
    """Build one freshly initialised network, drawing from the global generator.

    Args:
        arch: One of the paper's networks, such as "convnet"; "timm:NAME" or "torchvision:NAME"; or a factory, as a
            function or "file.py:factory". It gets `num_classes`, `in_chans` and `in_channels` if it declares them.
        shape: An image's (C, H, W).
        classes: The number of logits.

    Returns:
        A module in training mode, from normalised images (N, C, H, W) to logits (N, classes).

    Example:
        >>> build_network("convnet", (3, 8, 8), 5)(images).shape
        torch.Size([12, 5])
    """
    return network_factory(arch, shape, classes)()


def _paper_network(arch: str, shape: Shape, classes: int) -> nn.Module:
    return with_cpu_kernels(NETWORKS[arch](shape, classes))


@torch.no_grad()
def _count_outputs(network: nn.Module, arch: Arch, shape: Shape) -> int:
    """It runs one forward pass, which also initialises any lazy layers."""
    try:
        return network.eval()(torch.zeros(2, *shape)).shape[1]
    except Exception as error:
        images = " x ".join(map(str, shape))
        raise ShiftplugError(f"{json_safe(arch)} cannot take images of {images}: {describe_error(error)}") from error


def _builder(arch: Arch, shape: Shape, classes: int) -> Callable[[], nn.Module]:
    offered = {"num_classes": classes, "in_chans": shape[0], "in_channels": shape[0]}
    if not isinstance(arch, str):
        return partial(call_factory, arch, json_safe(arch), **offered)
    library, _, name = arch.partition(":")
    if library in ("timm", "torchvision"):
        return partial(_from_library, library, name, shape, classes)
    place, _, name = arch.rpartition(":")
    return user_factory(place, name, **offered)


def _from_library(library: str, name: str, shape: Shape, classes: int) -> nn.Module:
    import timm  # both are slow to import
    import torchvision

    try:
        if library == "torchvision":
            return torchvision.models.get_model(name.partition(".")[0], num_classes=classes)
        config = timm.get_pretrained_cfg(name)
        size = {"img_size": shape[1:]} if config is not None and config.fixed_input_size else {}
        return timm.create_model(name, num_classes=classes, in_chans=shape[0], **size)
    except Exception as error:
        raise ShiftplugError(f"cannot build {library}:{name} for these images: {one_line(error)}") from error
