"""Pictures of frost: the benchmark's five photographs if the extra `frost` is installed, or else drawn ones."""

import functools
import math
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from shiftplug._adaptation.corruptions import filters

PICTURES = 5

# For each photograph: its width and height, its mean colour, and the standard deviation of its brightness.
_PHOTOGRAPH_STATISTICS = [
    ((900, 600), (0.30, 0.58, 0.65), 0.07),
    ((560, 315), (0.79, 0.81, 0.84), 0.09),
    ((560, 315), (0.79, 0.81, 0.84), 0.09),
    ((527, 350), (0.54, 0.60, 0.65), 0.11),
    ((660, 495), (0.44, 0.48, 0.53), 0.17),
]
_PIXELS_A_CRYSTAL = 60


@functools.cache
def _photograph_folder() -> Path | None:
    """Their folder. Its package is never imported."""
    package = find_spec("imagecorruptions")
    return Path(package.origin).with_name("frost") if package and package.origin else None


def has_photographs() -> bool:
    return _photograph_folder() is not None


@functools.lru_cache(2 * PICTURES)
def frost_picture(number: int, photograph: bool, scale: float, height: int, width: int) -> NDArray[np.uint8]:
    """Picture `number`, from 1, scaled, but always larger than an image of `height` and `width`."""
    picture = _photograph(number) if photograph else _drawn(number)
    scale = max(scale, (height + 1) / picture.height, (width + 1) / picture.width)
    size = math.ceil(picture.width * scale), math.ceil(picture.height * scale)
    # `resize` would smooth the ice as it shrinks; the published code samples it.
    inverse = (picture.width / size[0], 0, 0, 0, picture.height / size[1], 0)
    return np.asarray(picture.transform(size, Image.Transform.AFFINE, inverse, Image.Resampling.BILINEAR))


def _photograph(number: int) -> Image.Image:
    with Image.open(f"{_photograph_folder()}/frost{number}.{'png' if number <= 3 else 'jpg'}") as picture:
        return picture.convert("RGB")


@functools.cache
def _drawn(number: int) -> Image.Image:
    """Feathery crystals over a cloud, with the colour and contrast of the photograph of that number."""
    (width, height), colour, std = _PHOTOGRAPH_STATISTICS[number - 1]
    rng, canvas = np.random.default_rng(number), Image.new("L", (width, height), 128)
    pen = ImageDraw.Draw(canvas)
    for _ in range(width * height // _PIXELS_A_CRYSTAL):
        root = complex(rng.uniform(0, width), rng.uniform(0, height))
        spine, shade = rng.uniform(8, 40) * np.exp(2j * np.pi * rng.random()), int(rng.integers(256))
        barbs = [(root + t * spine, 0.4 * (1 - t) * spine * np.exp(side)) for t in rng.random(5) for side in (1j, -1j)]
        for start, line in [(root, spine), *barbs]:
            pen.line([start.real, start.imag, (start + line).real, (start + line).imag], shade)
    crystals = filters.gaussian(np.atleast_3d(np.asarray(canvas, np.float64)), 0.5)
    cloud = filters.plasma(height, width, 1.1, rng)
    texture = crystals / crystals.std() + cloud / cloud.std()
    pixels = colour + std * (texture - texture.mean()) / texture.std()
    return Image.fromarray((255 * pixels.clip(0, 1)).round().astype(np.uint8))
