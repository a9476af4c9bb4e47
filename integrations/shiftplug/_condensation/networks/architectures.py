"""From the name of an architecture to fresh networks of it: the paper's, a library's, or a user's own."""

import copy
import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shiftplug._core.errors import ShiftplugError, refusing
from shiftplug._core.random_state import seeded
from shiftplug._core.records import json_safe
from shiftplug._models.outputs import as_logits
from shiftplug._models.user import call_factory, user_factory

Shape = tuple[int, int, int]
Norm = Callable[[int], nn.Module]
Arch = str | Callable[..., nn.Module]

_LARGE_MAP = 2**15  # values of one image's feature map, from which a batch of them overflows a CPU's cache
_CONVNETS = {"convnet": (), "convnet-narrow": (32, 64), "convnet-slim": (16, 32)}
_VGG11 = [[(64, 3)], [(128, 3)], [(256, 3)] * 2, [(512, 3)] * 2, [(512, 3)] * 2]


class InstanceNorm(nn.GroupNorm):
    """Affine instance norm, with one group for each channel as in the paper."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels)

    def forward(self, input: Tensor) -> Tensor:
        if input.stride(1) != 1 or torch.compiler.is_compiling():
            return super().forward(input)
        # For channels_last, PyTorch vectorises only within a group. Batch norm of (pixels, N * C) is the same function.
        count, channels, height, width = input.shape
        if count == 1:
            return F.batch_norm(input, None, None, self.weight, self.bias, training=True)
        columns = input.permute(2, 3, 0, 1).reshape(height * width, -1)
        columns = F.batch_norm(columns, None, None, self.weight.repeat(count), self.bias.repeat(count), training=True)
        output = columns.view(height, width, count, channels).permute(2, 3, 0, 1)
        return output.contiguous(memory_format=torch.channels_last)


class NormReluPool(InstanceNorm):
    """The rest of a ConvNet's block. As one layer, it can finish with each image while that is in the CPU's cache."""

    def __init__(self, channels: int, pool: int) -> None:
        super().__init__(channels)
        self.pool = pool

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu and input.stride(1) == 1 and len(input) > 1 and input.shape[1:].numel() >= _LARGE_MAP:
            return torch.cat([self.forward(image) for image in input.split(1)])
        return F.avg_pool2d(super().forward(input).relu_(), self.pool)


def _convolution(
    shape: Shape, least: int, outputs: int, kernel: int, padding: int, bias: bool = True
) -> tuple[nn.Module, Shape]:
    """A convolution that pads small images up to `least`, as the paper pads MNIST; and the shape of its output."""
    above, beside = (padding + max(0, least - side + 1) // 2 for side in shape[1:])
    layer = nn.Conv2d(shape[0], outputs, kernel, padding=(above, beside), bias=bias)
    return layer, (outputs, shape[1] + 2 * above - kernel + 1, shape[2] + 2 * beside - kernel + 1)


def convnet_blocks(shape: Sequence[int]) -> int:
    """Three, and one more for each doubling of the shorter side from 32 pixels."""
    return max(min(shape[1:]).bit_length() - 3, 3)


def convnet(shape: Shape, classes: int, first_widths: Sequence[int] = (), blocks: int | None = None) -> nn.Sequential:
    """Blocks of 3 x 3 convolution, instance norm, ReLU and pooling, then a linear layer. The later ones are 128 wide.

    No block pools below the 4 x 4 that the paper's images end at. Instance norm over fewer pixels has
    gradients too erratic to match: on 8 x 8 digits, the condensed set then does worse than a random one.
    """
    if shape[1] * shape[2] == 1:
        raise ShiftplugError("convnet needs images of more than one pixel")
    widths = [*first_widths, *[128] * ((blocks or convnet_blocks(shape)) - len(first_widths))]
    first, (_, height, width) = _convolution(shape, 32 if shape[1:] == (28, 28) else 0, widths[0], 3, 1)
    convolutions = [first, *(nn.Conv2d(inputs, outputs, 3, padding=1) for inputs, outputs in pairwise(widths))]
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    index = 0  # saved weights are numbered as if each ReLU and each pooling were a layer
    for convolution, channels in zip(convolutions, widths, strict=True):
        pool = 2 if min(height, width) >= 8 else 1
        layers |= {str(index): convolution, str(index + 1): NormReluPool(channels, pool)}
        index += 4 if pool > 1 else 3
        height, width = height // pool, width // pool
    layers |= {str(index): nn.Flatten(), str(index + 1): nn.Linear(widths[-1] * height * width, classes)}
    return nn.Sequential(layers)


def _dense(inputs: int, *widths: int) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for before, after in pairwise((inputs, *widths)):
        layers += [nn.Linear(before, after), nn.ReLU(inplace=True)]
    return layers[:-1]


def _pooled_stages(
    shape: Shape,
    classes: int,
    stages: Sequence[Sequence[tuple[int, int]]],
    hidden: Sequence[int] = (),
    norm: Norm | None = None,
    padded: bool = True,
) -> nn.Module:
    """LeNet, AlexNet or VGG. A stage has the channels and the kernel of each convolution, and ends in max pooling."""
    layers: list[nn.Module] = []
    for stage in stages:
        for channels, kernel in stage:
            layer, shape = _convolution(shape, 0 if layers else 32, channels, kernel, kernel // 2 if padded else 0)
            layers += [layer, *([norm(channels)] if norm else []), nn.ReLU(inplace=True)]
        layers.append(nn.MaxPool2d(2))
        shape = shape[0], shape[1] // 2, shape[2] // 2
    return nn.Sequential(*layers, *_dense(math.prod(shape), *hidden, classes))


class _Residual(nn.Module):
    """A block that widens the map also halves it: by a stride, or by pooling."""

    def __init__(self, inputs: int, outputs: int, norm: Norm, pooled: bool) -> None:
        super().__init__()
        stride = 2 if inputs != outputs and not pooled else 1
        pool = [nn.AvgPool2d(2)] if inputs != outputs and pooled else []
        self.body = nn.Sequential(
            *(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), norm(outputs), nn.ReLU(inplace=True), *pool),
            *(nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), norm(outputs)),
        )
        self.shortcut = nn.Sequential()
        if inputs != outputs:
            self.shortcut.extend([nn.Conv2d(inputs, outputs, 1, stride, bias=False), *pool, norm(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu_()


class _Mean(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean((2, 3))  # adaptive pooling has no repeatable backward pass on a GPU


def resnet18(shape: Shape, classes: int, norm: Norm = InstanceNorm, pooled: bool = False) -> nn.Module:
    """`pooled` is the variant that the paper matches on: pooling in place of strides, and none at the end."""
    first, (_, height, width) = _convolution(shape, 28, 64, 3, 1, bias=False)
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    blocks = [_Residual(inputs, outputs, norm, pooled) for inputs, outputs in pairwise(widths)]
    head = _dense(512 * (height // 8) * (width // 8), classes) if pooled else [_Mean(), nn.Linear(512, classes)]
    return nn.Sequential(first, norm(64), nn.ReLU(inplace=True), *blocks, *head)


# Each of the paper's networks is exactly the paper's on its images, and takes any other size too.
NETWORKS: dict[str, Callable[[Shape, int], nn.Module]] = {
    **{name: partial(convnet, first_widths=widths) for name, widths in _CONVNETS.items()},
    **{f"{name}-d3": partial(convnet, first_widths=widths, blocks=3) for name, widths in _CONVNETS.items()},
    "mlp": lambda shape, classes: nn.Sequential(*_dense(math.prod(shape), 128, 128, classes)),
    "lenet": partial(_pooled_stages, stages=[[(6, 5)], [(16, 5)]], hidden=(120, 84), padded=False),
    "alexnet": partial(_pooled_stages, stages=[[(128, 5)], [(192, 5)], [(256, 3), (192, 3), (192, 3)]]),
    "vgg11": partial(_pooled_stages, stages=_VGG11, norm=InstanceNorm),
    "resnet18": resnet18,
    "vgg11-bn": partial(_pooled_stages, stages=_VGG11, norm=nn.BatchNorm2d),
    "resnet18-bn": partial(resnet18, norm=nn.BatchNorm2d, pooled=True),
}


def with_three_blocks(arch: Arch, shape: Sequence[int]) -> Arch:
    """What `arch` meant for images of this shape when sets of version 0.2 were made."""
    return f"{arch}-d3" if isinstance(arch, str) and arch in _CONVNETS and convnet_blocks(shape) > 3 else arch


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
        return partial(NETWORKS[arch], shape, classes)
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
        arch: As for `network_factory`.
        shape: An image's (C, H, W).
        classes: The number of logits.

    Returns:
        A module in training mode, from normalised images (N, C, H, W) to logits (N, classes).

    Example:
        >>> build_network("convnet", (3, 8, 8), 5)(images).shape
        torch.Size([12, 5])
    """
    return network_factory(arch, shape, classes)()


@torch.no_grad()
def _count_outputs(network: nn.Module, arch: Arch, shape: Shape) -> int:
    """It runs one forward pass, which also initialises any lazy layers."""
    with refusing(f"{json_safe(arch)} cannot take images of {' x '.join(map(str, shape))}"):
        return network.eval()(torch.zeros(2, *shape)).shape[1]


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

    with refusing(f"cannot build {library}:{name} for these images"):
        if library == "torchvision":
            return torchvision.models.get_model(name.partition(".")[0], num_classes=classes)
        config = timm.get_pretrained_cfg(name)
        size = {"img_size": shape[1:]} if config is not None and config.fixed_input_size else {}
        return timm.create_model(name, num_classes=classes, in_chans=shape[0], **size)
