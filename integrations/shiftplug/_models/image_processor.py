"""Measures a Hugging Face image processor by trying it, since each kind reads its settings in its own way."""

from collections.abc import Iterator
from dataclasses import replace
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
_WIDE = 301, 418  # the height and width of a test image


class Processor:
    """`plain` has its mean and std. `bgr` says whether it then reverses the channels."""

    def __init__(self, processor: Any, channels: int | None) -> None:
        self._processor, self._mode = processor, "L" if channels == 1 else "RGB"
        self._placements: dict[Sides, Placement] = {}
        resample = getattr(processor, "resample", 2)
        self._interpolation = (Image.Resampling(resample) if isinstance(resample, int) else resample).name.lower()

        placed = self.place((64, 64))
        row, column = (start + side // 2 for start, side in zip(placed.corner, placed.sides, strict=True))
        black, white, red = (self._colour(each, (64, 64))[:, row, column] for each in ("black", "white", "red"))
        self._black, self._white = black.view(-1, 1, 1), white.view(-1, 1, 1)
        self.bgr = int(((red - black) / (white - black)).argmax()) == 2
        std = 1 / (white - black)
        self.plain = Preprocessing(channels=len(std), mean=self._rounded(-black * std), std=self._rounded(std))

    def _process(self, image: Image.Image) -> Tensor:
        return self._processor(images=image.convert(self._mode), return_tensors="pt")["pixel_values"][0].double()

    def _colour(self, colour: str, sides: Sides) -> Tensor:
        return self._process(Image.new("RGB", sides[::-1], colour))

    def _as_rgb(self, values: Tensor) -> Tensor:
        return values.flip(0) if self.bgr else values

    def _rounded(self, values: Tensor) -> tuple[float, ...]:
        return tuple(float(f"{value + 0.0:.6g}") for value in self._as_rgb(values).tolist())

    def place(self, sides: Sides) -> Placement:
        """Asks the processor once for each size of frame, since each kind rounds and pads in its own way."""
        if (found := self._placements.get(sides)) is None:
            contrast = (self._colour("white", sides)[0] - self._colour("black", sides)[0]).abs()
            shown = contrast > contrast.max() / 2
            rows, columns = (shown.any(other).nonzero()[:, 0].tolist() for other in (1, 0))
            found = Placement((len(rows), len(columns)), (len(shown), len(shown[0])), (rows[0], columns[0]))
            if len(self._placements) < _MOST_SIZES:
                self._placements[sides] = found
        return found

    def whole_frames(self, *, masked: bool) -> tuple[Preprocessing, InnerResize | None]:
        """For a segmenter or a detector: frames are squashed to its one size, or else the model resizes them itself."""
        interpolation, wide = "bicubic" if self._interpolation == "bicubic" else "bilinear", self.place(_WIDE)
        if wide.sides == wide.canvas and wide == self.place(_WIDE[::-1]):
            return replace(self.plain, size=wide.sides, crop_mode="hf-squash", interpolation=interpolation), None
        fill = self._as_rgb(self._colour("white", _WIDE)[:, -1, -1]).tolist() if wide.sides != wide.canvas else [0.0]
        return self.plain, InnerResize(self.place, interpolation, tuple(fill), masked)

    def cropping(self) -> Preprocessing:
        """For a classifier or a backbone: what gives the same pixels as the processor."""
        noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(*_WIDE, 3), dtype=np.uint8))
        noise = noise.convert(self._mode)

        def processed(image: Image.Image) -> Tensor:
            return self._as_rgb((self._process(image) - self._black) / (self._white - self._black))

        def difference(candidate: Preprocessing, image: Image.Image, wanted: Tensor) -> float:
            pixels = torch.from_numpy(np.atleast_3d(np.array(candidate.resize(image)))).permute(2, 0, 1)
            return float((pixels / 255 - wanted).abs().mean())

        wanted = processed(noise)
        if wanted.shape[1:] == _WIDE:  # it resizes nothing
            return self.plain
        candidates = self._candidates(wanted.shape[1], wanted.shape[2])
        best = min(candidates, key=lambda candidate: difference(candidate, noise, wanted))
        smooth = noise.crop((0, 0, 12, 9)).resize(noise.size, Image.Resampling.BICUBIC)
        if difference(best, smooth, processed(smooth)) > _LARGEST_DIFFERENCE:
            raise ShiftplugError(
                f"{type(self._processor).__name__} crops or pads images in a way that is not known here; write a "
                "function that returns the model behind those steps, and give that as FILE.py:FACTORY"
            )
        return best

    def _candidates(self, height: int, width: int) -> Iterator[Preprocessing]:
        processor, base = self._processor, replace(self.plain, size=(height, width))
        if timm := getattr(processor, "data_config", None):
            yield replace(base, crop=timm["crop_pct"], crop_mode=timm["crop_mode"], interpolation=timm["interpolation"])
        size = dict(getattr(processor, "size", None) or {})
        side = size.get("shortest_edge") or size.get("height") or height
        # The side before the crop. ConvNeXt's and PoolFormer's have a `crop_pct`, and LeViT's a fixed one.
        for resized in (side, int(side / (getattr(processor, "crop_pct", None) or 1)), int(side * 256 / 224), height):
            for mode in HF_CROP_MODES:
                for interpolation in dict.fromkeys((self._interpolation, "bicubic")):
                    if interpolation in ("nearest", "bilinear", "bicubic"):
                        yield replace(base, crop=height / resized, crop_mode=mode, interpolation=interpolation)
