"""What a model expects of its input, and the resizing that brings an image there."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from PIL.Image import Image
from torch import Tensor

from shiftplug._core.errors import ShiftplugError, whole_number
from shiftplug._core.limits import check_images

Picture = TypeVar("Picture", Image, Tensor)
Size = int | Sequence[int]


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """The model applies `mean` and `std` itself. The rest is applied as images are read."""

    size: tuple[int, int] | None = None  # height and width; None takes images at their own size
    crop: float = 1.0  # the share of the resized side that the central crop keeps
    crop_mode: str = "center"  # as in timm
    interpolation: str = "bilinear"
    channels: int | None = None
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def resize(self, picture: Picture) -> Picture:
        """Resize and crop a PIL image or a float batch. One that already has the size is left alone."""
        size = picture.size[::-1] if isinstance(picture, Image) else tuple(picture.shape[-2:])
        if self.size is None or size == self.size:
            return picture
        resized = _transform(self)(picture)
        return resized if isinstance(picture, Image) else resized.clamp(0, 1)  # bicubic overshoots


@functools.cache
def _transform(to: Preprocessing) -> Callable[[Any], Any]:
    from timm.data import create_transform  # slow to import, and most runs resize nothing

    assert to.size is not None
    transform = create_transform(
        (3, *to.size), interpolation=to.interpolation, crop_pct=to.crop, crop_mode=to.crop_mode, normalize=False
    )
    transform.transforms.pop()  # the conversion to a tensor
    return transform


def as_size(size: Size | None) -> tuple[int, int] | None:
    """One side, or height and width."""
    if size is None:
        return None
    sides = [whole_number("size", side) for side in (size if isinstance(size, Sequence) else [size])]
    if len(sides) not in (1, 2):
        raise ShiftplugError(f"size takes one side, or height and width, not {size!r}")
    check_images(1, sides, "size")
    return sides[0], sides[-1]
