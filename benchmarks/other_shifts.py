"""Writes a stream of fourteen shifts that are not among the 15 corruptions, on grey or colour test images.

python benchmarks/other_shifts.py $D/cifar10 $D/other

With --later, it writes eight more, which no estimate of a fault has an operation for.
"""

import argparse
import io
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

import shiftplug

Images = NDArray[np.float64]  # NHWC


def _blurred(x: Images, sigma: float) -> Images:
    return ndimage.gaussian_filter(x, (0, sigma, sigma, 0))


def gamma(x: Images, rng: Generator) -> Images:
    return x**3


def colour_cast(x: Images, rng: Generator) -> Images:
    channels = x.shape[3]
    return x * [0.6, 1.0, 0.35][:channels] + [0.4, 0.05, 0.0][:channels]


def speckle(x: Images, rng: Generator) -> Images:
    return x * rng.normal(1, 0.25, x.shape)


def lost_pixels(x: Images, rng: Generator) -> Images:
    return x * (rng.random((*x.shape[:3], 1)) > 0.2)


def banding(x: Images, rng: Generator) -> Images:
    """Each row of each image has its own offset."""
    return x + rng.normal(0, 0.12, (*x.shape[:2], 1, 1))


def oversharpen(x: Images, rng: Generator) -> Images:
    return x + 3 * (x - _blurred(x, 1))


def fixed_pattern(x: Images, rng: Generator) -> Images:
    """The same noise on every image, as a sensor's."""
    return x + rng.normal(0, 0.12, (1, *x.shape[1:3], 1))


def low_light(x: Images, rng: Generator) -> Images:
    return rng.poisson(0.2 * x * 300) / 300 + rng.normal(0, 0.01, x.shape)


def gaussian_blur(x: Images, rng: Generator) -> Images:
    return _blurred(x, 1.1)


def interference(x: Images, rng: Generator) -> Images:
    """A slanted wave, with another phase on each image."""
    rows, columns = np.indices(x.shape[1:3])
    phases = rng.uniform(0, 2 * np.pi, (len(x), 1, 1))
    return x + 0.15 * np.sin(0.9 * rows + 1.4 * columns + phases)[..., None]


def dead_lines(x: Images, rng: Generator) -> Images:
    return x * (np.arange(x.shape[2]) % 5 != 2)[:, None]


def dither(x: Images, rng: Generator) -> Images:
    """Four levels a channel, ordered by Bayer's 2 x 2 matrix."""
    rows, columns = np.indices(x.shape[1:3]) % 2
    return np.floor(3 * x + np.array([[0.125, 0.625], [0.875, 0.375]])[rows, columns, None]) / 3


def vignette(x: Images, rng: Generator) -> Images:
    rows, columns = np.meshgrid(*(np.linspace(-1, 1, side) for side in x.shape[1:3]), indexing="ij")
    return x * np.exp(-1.2 * (rows**2 + columns**2))[..., None]


def overexposure(x: Images, rng: Generator) -> Images:
    return 1.5 * x**0.6


def fringes(x: Images, rng: Generator) -> Images:
    """Chromatic aberration: each channel is moved sideways by another amount."""
    return np.stack([np.roll(x[..., channel], channel - 1, axis=2) for channel in range(x.shape[3])], axis=3)


def row_jitter(x: Images, rng: Generator) -> Images:
    columns = (np.arange(x.shape[2]) + rng.integers(-1, 2, (*x.shape[:2], 1))).clip(0, x.shape[2] - 1)
    return np.take_along_axis(x, columns[..., None], axis=2)


def posterise(x: Images, rng: Generator) -> Images:
    return (4 * x).round() / 4


def median(x: Images, rng: Generator) -> Images:
    """A camera's own denoising."""
    return ndimage.median_filter(x, (1, 3, 3, 1))


def ghost(x: Images, rng: Generator) -> Images:
    return 0.6 * x + 0.4 * np.roll(x, (2, 3), axis=(1, 2))


def dirt(x: Images, rng: Generator) -> Images:
    spots = _blurred(rng.normal(size=(*x.shape[:3], 1)), 1.5)
    return x * (1 - 0.8 * (spots / spots.std() - 0.8).clip(0, 1))


def webp(x: Images, rng: Generator) -> Images:
    def compressed(image: Images) -> Images:
        Image.fromarray((255 * image).round().astype(np.uint8).squeeze()).save(file := io.BytesIO(), "WEBP", quality=15)
        return np.asarray(Image.open(file))[..., : x.shape[3]] / 255

    return np.stack([*map(compressed, x)])


def reversed_channels(x: Images, rng: Generator) -> Images:
    return x[..., ::-1]


# The defaults of vdp-plus were chosen with the first seven, on training images.
TUNED = (gamma, colour_cast, speckle, lost_pixels, banding, oversharpen, fixed_pattern)
LEFT_OUT = (low_light, gaussian_blur, interference, dead_lines, dither, vignette, overexposure)
LATER = (fringes, row_jitter, posterise, median, ghost, dirt, webp, reversed_channels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a name or a path")
    parser.add_argument("out", type=Path)
    parser.add_argument("--root")
    parser.add_argument("--split", default="test")
    parser.add_argument("--images", type=int, default=2000, help="in each domain")
    parser.add_argument("--later", action="store_true")
    args = parser.parse_args()

    data, rng = shiftplug.load_data(args.data, split=args.split, root=args.root), np.random.default_rng(0)
    args.out.mkdir(parents=True, exist_ok=True)
    for index, shift in enumerate(LATER if args.later else TUNED + LEFT_OUT):
        rows = (torch.arange(args.images) + index * args.images) % len(data)
        shifted = shift(data.batch(rows).permute(0, 2, 3, 1).double().numpy(), rng)
        images = (255 * shifted.clip(0, 1)).round().astype(np.uint8)
        np.savez(args.out / f"{index + 1}_{shift.__name__}.npz", images=images, labels=data.labels[rows].numpy())


if __name__ == "__main__":
    main()
