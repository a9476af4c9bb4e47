"""What a model expects of its input, and the resizing that brings an image there."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from PIL.Image import Image, Resampling, frombuffer
from torch import Tensor

from shiftplug._core.errors import ShiftplugError, whole_number
from shiftplug._core.limits import check_images

Picture = TypeVar("Picture", Image, Tensor)
Values = np.ndarray[Any, Any]
Range = tuple[float, float]  # the values of black and white
Size = int | Sequence[int]
Numbers = float | Sequence[float]

# As timm's "center" and "squash", but transformers rounds the sides and the crop's corner in another way.
HF_CROP_MODES = ("hf-center", "hf-squash")
OVERSHOOT = 0.25  # resampling and added noise may leave [0, 1] by a little; normalisation leaves it by more
GREY_WEIGHTS = (0.299, 0.587, 0.114)  # of red, green and blue, as Pillow converts colour to grey


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """The model applies `mean` and `std` itself. The rest is applied as images are read."""

    size: tuple[int, int] | None = None  # height and width; None takes images at their own size
    crop: float = 1.0  # the share of the resized side that the central crop keeps
    crop_mode: str = "center"  # as in timm, or one of HF_CROP_MODES
    interpolation: str = "bilinear"
    channels: int | None = None
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)

    def uncropped(self) -> "Preprocessing":
        """The same, but the whole image is squashed to the size."""
        return replace(self, crop=1.0, crop_mode="hf-squash" if self.crop_mode in HF_CROP_MODES else "squash")

    def resize(self, picture: Picture) -> Picture:
        """Resize and crop a PIL image or a float batch. One that already has the size is left alone."""
        size = picture.size[::-1] if isinstance(picture, Image) else tuple(picture.shape[-2:])
        if self.size is None or size == self.size:
            return picture
        is_usual = self.crop_mode == "squash" or (self.crop_mode == "center" and self.size[0] == self.size[1])
        if isinstance(picture, Image) and is_usual and self.crop <= 1 and self.interpolation in ("bilinear", "bicubic"):
            return self._resized_by_pillow(picture, *self.size)
        resized = _transform(self)(picture)
        return resized if isinstance(picture, Image) else resized.clamp(0, 1)  # bicubic overshoots

    def _resized_by_pillow(self, image: Image, height: int, width: int) -> Image:
        """The very pixels that timm gives, which takes longer to import than torch does."""
        sides = [int(side / self.crop) for side in (width, height)]
        if self.crop_mode == "center":
            sides = [int(sides[0] * side / min(image.size)) for side in image.size]
        left, top = round((sides[0] - width) / 2), round((sides[1] - height) / 2)
        resized = image.resize((sides[0], sides[1]), Resampling[self.interpolation.upper()])
        return resized.crop((left, top, left + width, top + height))


@functools.cache
def _transform(to: Preprocessing) -> Callable[[Any], Any]:
    if to.crop_mode in HF_CROP_MODES:
        return functools.partial(_resize_as_transformers, to)
    from timm.data import create_transform  # slow to import, and most runs resize nothing

    assert to.size is not None
    transform = create_transform(
        (3, *to.size), interpolation=to.interpolation, crop_pct=to.crop, crop_mode=to.crop_mode, normalize=False
    )
    transform.transforms.pop()  # the conversion to a tensor
    return transform


def _resize_as_transformers(to: Preprocessing, picture: Any) -> Any:
    from torchvision.transforms.v2 import InterpolationMode, functional

    if isinstance(picture, Image):
        return functional.to_pil_image(_resize_as_transformers(to, functional.pil_to_tensor(picture)))
    assert to.size is not None
    height, width = to.size
    sides = [round(side / to.crop) for side in to.size]
    if to.crop_mode == "hf-center":
        short, shape = max(sides), picture.shape[-2:]
        sides = [int(short * side / min(shape)) for side in shape]
    resized = functional.resize(picture, sides, InterpolationMode(to.interpolation), antialias=True)
    return functional.crop(resized, (sides[0] - height) // 2, (sides[1] - width) // 2, height, width)


def with_channels(images: Tensor, channels: int) -> Tensor:
    """A float batch, from colour to grey or from grey to colour."""
    if images.shape[1] == 3 and channels == 1:
        return (images * images.new_tensor(GREY_WEIGHTS).view(3, 1, 1)).sum(1, keepdim=True)
    return images.expand(-1, channels, -1, -1)


def array_as_image(values: Values, *, bgr: bool) -> Image:
    """HW or HWC bytes. With `bgr`, the colours are in OpenCV's order."""
    modes = {(): "L", (1,): "L", (3,): "RGB", (4,): "RGBA"}
    if values.ndim < 2 or (mode := modes.get(values.shape[2:])) is None:
        raise ShiftplugError(f"a frame of bytes is HW, or HWC with 1, 3 or 4 channels, not of shape {values.shape}")
    order = mode.replace("RGB", "BGR") if bgr else mode
    return frombuffer(mode, (values.shape[1], values.shape[0]), np.ascontiguousarray(values), "raw", order, 0, 1)


def to_numpy(values: Any) -> Values:
    if isinstance(values, Tensor):  # NumPy has no bfloat16
        values = values.detach().cpu().float() if values.is_floating_point() else values.cpu()
    return np.asarray(values)


def as_size(size: Size | None) -> tuple[int, int] | None:
    """One side, or height and width."""
    if size is None:
        return None
    sides = [whole_number("size", side) for side in (size if isinstance(size, Sequence) else [size])]
    if len(sides) not in (1, 2):
        raise ShiftplugError(f"size takes one side, or height and width, not {size!r}")
    check_images(1, sides, "size")
    return sides[0], sides[-1]


def per_channel(name: str, numbers: Numbers) -> tuple[float, ...]:
    """Check a "mean" or a "std"."""
    values = np.asarray(numbers).reshape(-1)
    if values.dtype.kind not in "uif" or len(values) not in (1, 3) or not np.isfinite(values).all():
        raise ShiftplugError(f"{name} takes one finite number, or one for each of three channels, not {numbers!r}")
    if values.max() > 10:  # far above any mean or std of [0, 1] pixels
        raise ShiftplugError(f"{name} must be on the [0, 1] scale; divide {numbers!r} by 255")
    if name == "std" and values.min() <= 0:
        raise ShiftplugError(f"std must be above 0, not {values.min():g}")
    return tuple(map(float, values))
