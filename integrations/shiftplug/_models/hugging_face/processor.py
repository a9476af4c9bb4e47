"""Turns an image processor into a `Preprocessing`, by trying it: each kind reads its settings in its own way."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from shiftplug._core.errors import ShiftplugError
from shiftplug._data.preprocessing import HF_CROP_MODES, Preprocessing
from shiftplug._models.inner_resize import InnerResize, Placement, Sides

_MOST_SIZES = 4096  # that are remembered
_LARGEST_DIFFERENCE = 3 / 255  # on average, in a smooth picture; another interpolation stays under it


def _process(processor: Any, image: Image.Image, mode: str) -> Tensor:
    return processor(images=image.convert(mode), return_tensors="pt")["pixel_values"][0]


def _normalisation(processor: Any, mode: str) -> tuple[Tensor, Tensor, bool]:
    """The mean and the std, in the order of the channels that it gives, and whether that order is BGR."""
    placed = _Placements(processor, mode)((64, 64))
    row, column = (start + side // 2 for start, side in zip(placed.corner, placed.sides, strict=True))

    def process_colour(colour: str) -> Tensor:
        return _process(processor, Image.new("RGB", (64, 64), colour), mode).double()[:, row, column]

    black = process_colour("black")
    std = 1 / (process_colour("white") - black)
    mean = -black * std
    return mean, std, int((process_colour("red") * std + mean).argmax()) == 2


def measure_processor(processor: Any, channels: int) -> tuple[Preprocessing, bool]:
    """What gives the same pixels as `processor`, and whether that then reverses the channels."""
    mode = "L" if channels == 1 else "RGB"
    mean, std, bgr = _normalisation(processor, mode)
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(301, 418, 3), dtype=np.uint8)).convert(mode)

    def processed(image: Image.Image) -> Tensor:
        pixels = _process(processor, image, mode).double() * std.view(-1, 1, 1) + mean.view(-1, 1, 1)
        return pixels.flip(0) if bgr else pixels

    def difference(candidate: Preprocessing, image: Image.Image, wanted: Tensor) -> float:
        pixels = torch.from_numpy(np.atleast_3d(np.array(candidate.resize(image)))).permute(2, 0, 1)
        return float((pixels / 255 - wanted).abs().mean())

    wanted, plain = processed(noise), _plain(mean, std, bgr)
    if wanted.shape[1:] == noise.size[::-1]:  # it resizes nothing
        return plain, bgr
    candidates = _candidates(processor, replace(plain, size=(wanted.shape[1], wanted.shape[2])))
    best = min(candidates, key=lambda candidate: difference(candidate, noise, wanted))
    smooth = noise.crop((0, 0, 12, 9)).resize(noise.size, Image.Resampling.BICUBIC)
    if difference(best, smooth, processed(smooth)) > _LARGEST_DIFFERENCE:
        raise ShiftplugError(
            f"{type(processor).__name__} crops or pads images in a way that is not known here; write a function that "
            "returns the model behind those steps, and give that as FILE.py:FACTORY"
        )
    return best, bgr


def measure_dense_processor(processor: Any, channels: int) -> tuple[Preprocessing, bool, InnerResize | None]:
    """The same for a segmenter or a detector, but nothing is cropped.

    If the processor fills one size, whole frames are squashed to it. Otherwise the model resizes and pads them itself.
    """
    mode = "L" if channels == 1 else "RGB"
    mean, std, bgr = _normalisation(processor, mode)
    plain, place = _plain(mean, std, bgr), _Placements(processor, mode)
    interpolation = "bicubic" if _interpolation(processor) == "bicubic" else "bilinear"
    wide = place((301, 418))
    if wide.sides == wide.canvas and wide == place((418, 301)):
        return replace(plain, size=wide.sides, crop_mode="hf-squash", interpolation=interpolation), bgr, None
    white = _process(processor, Image.new(mode, (418, 301), "white"), mode)
    fill = white[:, -1, -1].flip(0) if bgr else white[:, -1, -1]
    return plain, bgr, InnerResize(place, interpolation, tuple(fill.tolist()) if wide.sides != wide.canvas else (0.0,))


@dataclass(frozen=True)
class _Placements:
    """Asks the processor once for each size of frame, since each kind rounds and pads in its own way."""

    processor: Any
    mode: str
    known: dict[Sides, Placement] = field(default_factory=dict)

    def __call__(self, sides: Sides) -> Placement:
        if (found := self.known.get(sides)) is None:
            frames = (Image.new(self.mode, sides[::-1], colour) for colour in ("black", "white"))
            black, white = (_process(self.processor, frame, self.mode)[0] for frame in frames)
            shown = (white - black).abs() > (white - black).abs().max() / 2
            rows, columns = (shown.any(other).nonzero()[:, 0].tolist() for other in (1, 0))
            found = Placement((len(rows), len(columns)), (len(shown), len(shown[0])), (rows[0], columns[0]))
            if len(self.known) < _MOST_SIZES:
                self.known[sides] = found
        return found


def _interpolation(processor: Any) -> str:
    resample = getattr(processor, "resample", 2)
    return (Image.Resampling(resample).name if isinstance(resample, int) else resample.name).lower()


def _plain(mean: Tensor, std: Tensor, bgr: bool) -> Preprocessing:
    def rounded(values: Tensor) -> tuple[float, ...]:
        return tuple(float(f"{value + 0.0:.6g}") for value in (values.flip(0) if bgr else values).tolist())

    return Preprocessing(channels=len(mean), mean=rounded(mean), std=rounded(std))


def _candidates(processor: Any, base: Preprocessing) -> Iterator[Preprocessing]:
    assert base.size is not None
    if config := getattr(processor, "data_config", None):  # it wraps timm's
        yield replace(
            base, crop=config["crop_pct"], crop_mode=config["crop_mode"], interpolation=config["interpolation"]
        )
    size, height = dict(getattr(processor, "size", None) or {}), base.size[0]
    side = size.get("shortest_edge") or size.get("height") or height
    # The side before the crop. ConvNeXt's and PoolFormer's have a `crop_pct`, and LeViT's a fixed one.
    for resized in (side, int(side / (getattr(processor, "crop_pct", None) or 1)), int(side * 256 / 224), height):
        for mode in HF_CROP_MODES:
            for interpolation in dict.fromkeys((_interpolation(processor), "bicubic")):
                if interpolation in ("nearest", "bilinear", "bicubic"):
                    yield replace(base, crop=height / resized, crop_mode=mode, interpolation=interpolation)
