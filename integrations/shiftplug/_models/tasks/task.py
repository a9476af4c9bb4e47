"""The interface of a task, and helpers for reading a model's output."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from shiftplug._core.runtime import without_autocast
from shiftplug._data.transforms import resample

# An affine change of view, which moves images and answers alike.


@dataclass(frozen=True, eq=False)
class Warp:
    """An affine change of view, the same for each image of a batch. Calling it on images gives that view of them.

    Args:
        matrix: A CPU tensor (2, 3) that takes a point (x, y, 1) of the view to its place in the image. As in
            `affine_grid`, both run from -1 to 1, so it suits any resolution.

    Example:
        >>> Warp.mirror()(images).allclose(images.flip(3), atol=1e-5)
        True
    """

    matrix: Tensor

    @classmethod
    def identity(cls) -> "Warp":
        """The view that moves nothing."""
        return cls(torch.eye(2, 3))

    @classmethod
    def mirror(cls) -> "Warp":
        """The view that swaps left and right."""
        return cls.identity().mirrored()

    def mirrored(self) -> "Warp":
        """The mirror image of this view."""
        return Warp(self.matrix * torch.tensor([-1, 1, 1]))

    def inverse(self) -> "Warp":
        """The way back from this view to the image."""
        return Warp(torch.cat([self.matrix.float(), torch.tensor([[0.0, 0, 1]])]).inverse()[:2])

    def __call__(self, images: Tensor) -> Tensor:
        """Pixels from outside the frame repeat its border."""
        with without_autocast(images.device):  # half floats cannot address pixels
            return resample(images, self.matrix, "border")

    def sources(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Where the points (`x`, `y`) of the view lie in the image."""
        (xx, xy, x0), (yx, yy, y0) = self.matrix.tolist()
        return xx * x + xy * y + x0, yx * x + yy * y + y0


Detections = list[dict[str, Tensor]]  # for each image: `boxes` as x1, y1, x2, y2 in pixels, `scores` and `labels`
DETECTION_KEYS = ("boxes", "scores", "labels")


@dataclass(frozen=True)
class Task(ABC):
    """What a model does. Inside a method, `self.model.task` is one from `prepare` on.

    An answer is what `read` makes of a model's output: logits with the classes second, or a list with a dict of
    `boxes`, `scores` and `labels` for each image.

    Attributes:
        name: "classification", "segmentation" or "detection".

    Example:
        >>> method = shiftplug.adapt("source", model)
        >>> logits = method(images)
        >>> method.model.task.name, method.model.task.uncertainty(logits).shape
        ('classification', torch.Size([12]))
    """

    name: ClassVar[str]

    @abstractmethod
    def recognises(self, output: Any, images: Tensor) -> bool:
        """Whether `output`, for `images`, is plainly that of this task."""

    @abstractmethod
    def read(self, output: Any, images: Tensor, network: nn.Module) -> Any:
        """The answer in the `output` that `network` returned for `images`."""

    @abstractmethod
    def uncertainty(self, answer: Any) -> Tensor:
        """An entropy for each image of the `answer`, in nats."""

    @abstractmethod
    def flipped(self, answer: Any, width: int) -> Any:
        """The `answer` for the mirror images, which are `width` pixels wide."""

    @abstractmethod
    def warped(self, answer: Any, warp: Warp, size: Sequence[int]) -> tuple[Any, Tensor]:
        """The `answer` for images of `size`, a height and a width, as `warp` moves it. And where that is known.

        The second is a bool for each image, or for each pixel of a map: false where the view looks outside the frame.
        """

    @abstractmethod
    def predictions(self, answer: Any, size: Sequence[int] | None = None) -> Any:
        """What is scored of an `answer`: classes, masks or boxes. Masks are made at `size`, a height and a width."""


def part_of(output: Any, *names: str) -> Any:
    """The first of these items or attributes that `output` has, or None."""
    found = (output.get(name) if isinstance(output, Mapping) else getattr(output, name, None) for name in names)
    return next((each for each in found if each is not None), None)


def main_output(output: Any, *names: str) -> Any:
    """The first of the parts `names`, or else `output` itself. Of a tuple or list, the first: the rest is auxiliary."""
    output = output if (named := part_of(output, *names)) is None else named
    return output[0] if isinstance(output, tuple | list) and output else output


def described(output: Any) -> str:
    if isinstance(output, Tensor):
        return f"shape {tuple(output.shape)}"
    keys = f" of {', '.join(map(str, output))}" if isinstance(output, Mapping) and output else ""
    return f"a {type(output).__name__}{keys}"


def entropy(logits: Tensor) -> Tensor:
    """Over the second dimension. A class that is masked with -inf adds nothing."""
    logs = logits.log_softmax(dim=1)
    return -(logits.softmax(dim=1) * logs.masked_fill(logs == -math.inf, 0)).sum(dim=1)


def is_scores(output: Any, *dimensions: int) -> bool:
    return isinstance(output, torch.Tensor) and output.ndim in dimensions and output.is_floating_point()
