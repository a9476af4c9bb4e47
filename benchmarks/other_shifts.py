"""Writes a stream of fourteen shifts that are not among the 15 corruptions, on grey or colour test images.

python benchmarks/other_shifts.py $D/cifar10 $D/other
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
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


# The defaults of vdp-plus were chosen with the first seven, on training images.
TUNED = (gamma, colour_cast, speckle, lost_pixels, banding, oversharpen, fixed_pattern)
LEFT_OUT = (low_light, gaussian_blur, interference, dead_lines, dither, vignette, overexposure)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a name or a path")
    parser.add_argument("out", type=Path)
    parser.add_argument("--root")
    parser.add_argument("--split", default="test")
    parser.add_argument("--images", type=int, default=2000, help="in each domain")
    args = parser.parse_args()

    data, rng = shiftplug.load_data(args.data, split=args.split, root=args.root), np.random.default_rng(0)
    args.out.mkdir(parents=True, exist_ok=True)
    for index, shift in enumerate(TUNED + LEFT_OUT):
        rows = (torch.arange(args.images) + index * args.images) % len(data)
        shifted = shift(data.batch(rows).permute(0, 2, 3, 1).double().numpy(), rng)
        images = (255 * shifted.clip(0, 1)).round().astype(np.uint8)
        np.savez(args.out / f"{index + 1}_{shift.__name__}.npz", images=images, labels=data.labels[rows].numpy())


if __name__ == "__main__":
    main()
