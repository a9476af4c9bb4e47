"""The networks of the condensation paper. Each is the paper's on its images, and takes any other size too."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

from torch import Tensor, nn

from shiftplug._core.errors import ShiftplugError

Shape = tuple[int, int, int]
Norm = Callable[[int], nn.Module]


def _instance_norm(channels: int) -> nn.Module:
    return nn.GroupNorm(channels, channels)


def _first_convolution(
    shape: Shape, least: int, outputs: int, kernel: int, padding: int, bias: bool = True
) -> tuple[nn.Module, int, int]:
    """A first convolution that pads small images up to `least`, as the paper pads MNIST; and the padded size."""
    above, beside = (max(0, least - side + 1) // 2 for side in shape[1:])
    layer = nn.Conv2d(shape[0], outputs, kernel, padding=(padding + above, padding + beside), bias=bias)
    return layer, shape[1] + 2 * above, shape[2] + 2 * beside


class ConvNet(nn.Sequential):
    """Marks the layers that `convnet` builds, for which there is a faster pass."""


def convnet(shape: Shape, classes: int, widths: tuple[int, int, int] = (128, 128, 128)) -> ConvNet:
    """Three blocks of 3 x 3 convolution, instance norm, ReLU and pooling, then a linear layer.

    No block pools below the 4 x 4 that the paper's images end at. Instance norm over fewer pixels has
    gradients too erratic to match: on 8 x 8 digits, the condensed set then does worse than a random one.
    """
    if shape[1] * shape[2] == 1:
        raise ShiftplugError("convnet needs images of more than one pixel")
    first, height, width = _first_convolution(shape, 32 if shape[1:] == (28, 28) else 0, widths[0], 3, 1)
    layers: list[nn.Module] = []
    convolutions = [first, *(nn.Conv2d(inputs, outputs, 3, padding=1) for inputs, outputs in pairwise(widths))]
    for convolution, channels in zip(convolutions, widths, strict=True):
        layers += [convolution, _instance_norm(channels), nn.ReLU(inplace=True)]
        if min(height, width) >= 8:
            layers.append(nn.AvgPool2d(2))
            height, width = height // 2, width // 2
    return ConvNet(*layers, nn.Flatten(), nn.Linear(widths[-1] * height * width, classes))


def _dense(inputs: int, *widths: int) -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for before, after in pairwise((inputs, *widths)):
        layers += [nn.Linear(before, after), nn.ReLU(inplace=True)]
    return layers[:-1]


def mlp(shape: Shape, classes: int) -> nn.Module:
    return nn.Sequential(*_dense(shape[0] * shape[1] * shape[2], 128, 128, classes))


def lenet(shape: Shape, classes: int) -> nn.Module:
    first, *sides = _first_convolution(shape, 32, 6, 5, 0)
    height, width = (((side - 4) // 2 - 4) // 2 for side in sides)
    return nn.Sequential(
        *(first, nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *_dense(16 * height * width, 120, 84, classes),
    )


def alexnet(shape: Shape, classes: int) -> nn.Module:
    first, height, width = _first_convolution(shape, 32, 128, 5, 2)
    return nn.Sequential(
        *(first, nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(128, 192, 5, padding=2), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *(nn.Conv2d(192, 256, 3, padding=1), nn.ReLU(inplace=True)),
        *(nn.Conv2d(256, 192, 3, padding=1), nn.ReLU(inplace=True)),
        *(nn.Conv2d(192, 192, 3, padding=1), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
        *_dense(192 * (height // 8) * (width // 8), classes),
    )


def vgg11(shape: Shape, classes: int, norm: Norm = _instance_norm) -> nn.Module:
    first, height, width = _first_convolution(shape, 32, 64, 3, 1)
    layers = [first, norm(64), nn.ReLU(inplace=True), nn.MaxPool2d(2)]
    for widths in ((64, 128), (128, 256, 256), (256, 512, 512), (512, 512, 512)):
        for inputs, outputs in pairwise(widths):
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1), norm(outputs), nn.ReLU(inplace=True)]
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, *_dense(512 * (height // 32) * (width // 32), classes))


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


def resnet18(shape: Shape, classes: int, norm: Norm = _instance_norm, pooled: bool = False) -> nn.Module:
    """`pooled` is the variant that the paper matches on: pooling in place of strides, and none at the end."""
    first, height, width = _first_convolution(shape, 28, 64, 3, 1, bias=False)
    widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
    blocks = [_Residual(inputs, outputs, norm, pooled) for inputs, outputs in pairwise(widths)]
    head = _dense(512 * (height // 8) * (width // 8), classes) if pooled else [_Mean(), nn.Linear(512, classes)]
    return nn.Sequential(first, norm(64), nn.ReLU(inplace=True), *blocks, *head)


NETWORKS: dict[str, Callable[[Shape, int], nn.Module]] = {
    "convnet": convnet,
    "convnet-narrow": partial(convnet, widths=(32, 64, 128)),
    "mlp": mlp,
    "lenet": lenet,
    "alexnet": alexnet,
    "vgg11": vgg11,
    "resnet18": resnet18,
    "vgg11-bn": partial(vgg11, norm=nn.BatchNorm2d),
    "resnet18-bn": partial(resnet18, norm=nn.BatchNorm2d, pooled=True),
}
