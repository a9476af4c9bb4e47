"""The 15 corruptions of Hendrycks and Dietterich (ICLR 2019), for grey or colour images of any size.

Each takes a float HWC image, a generator, and the `CONSTANTS` of one severity.
"""

import io
from collections.abc import Sequence
from typing import Self

import numpy as np
import scipy
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from shiftplug._adaptation.corruptions import filters
from shiftplug._adaptation.corruptions.filters import Array
from shiftplug._adaptation.corruptions.frost import PICTURES, frost_picture, has_photographs
from shiftplug._data.image_set import ImageSet

_ELASTIC_UNIT = 244 / 224  # ImageNet-C's elastic lengths are fractions of 244 pixels, on images of 224

# The corruptions in their usual order, with the constants of CIFAR-C and of ImageNet-C at severities 1 to 5.
CONSTANTS: dict[str, dict[str, Sequence[float | tuple[float, ...]]]] = {
    "gaussian_noise": {"cifar": [0.04, 0.06, 0.08, 0.09, 0.10], "imagenet": [0.08, 0.12, 0.18, 0.26, 0.38]},
    "shot_noise": {"cifar": [500, 250, 100, 75, 50], "imagenet": [60, 25, 12, 5, 3]},
    "impulse_noise": {"cifar": [0.01, 0.02, 0.03, 0.05, 0.07], "imagenet": [0.03, 0.06, 0.09, 0.17, 0.27]},
    "defocus_blur": {
        "cifar": [(0.3, 0.4), (0.4, 0.5), (0.5, 0.6), (1, 0.2), (1.5, 0.1)],
        "imagenet": [(3, 0.1), (4, 0.5), (6, 0.5), (8, 0.5), (10, 0.5)],
    },
    "glass_blur": {
        "cifar": [(0.05, 1, 1), (0.25, 1, 1), (0.4, 1, 1), (0.25, 1, 2), (0.4, 1, 2)],
        "imagenet": [(0.7, 1, 2), (0.9, 2, 1), (1, 2, 3), (1.1, 3, 2), (1.5, 4, 2)],
    },
    "motion_blur": {
        "cifar": [(6, 1), (6, 1.5), (6, 2), (8, 2), (9, 2.5)],
        "imagenet": [(10, 3), (15, 5), (15, 8), (15, 12), (20, 15)],
    },
    "zoom_blur": {
        "cifar": [(1.06, 0.01), (1.11, 0.01), (1.16, 0.01), (1.21, 0.01), (1.26, 0.01)],
        "imagenet": [(1.11, 0.01), (1.16, 0.01), (1.21, 0.02), (1.26, 0.02), (1.31, 0.03)],
    },
    "snow": {
        "cifar": [
            (0.1, 0.2, 1, 0.6, 8, 3, 0.95),
            (0.1, 0.2, 1, 0.5, 10, 4, 0.9),
            (0.15, 0.3, 1.75, 0.55, 10, 4, 0.9),
            (0.25, 0.3, 2.25, 0.6, 12, 6, 0.85),
            (0.3, 0.3, 1.25, 0.65, 14, 12, 0.8),
        ],
        "imagenet": [
            (0.1, 0.3, 3, 0.5, 10, 4, 0.8),
            (0.2, 0.3, 2, 0.5, 12, 4, 0.7),
            (0.55, 0.3, 4, 0.9, 12, 8, 0.7),
            (0.55, 0.3, 4.5, 0.85, 12, 8, 0.65),
            (0.55, 0.3, 2.5, 0.85, 12, 12, 0.55),
        ],
    },
    "frost": {
        "cifar": [(1, 0.2, 0.2), (1, 0.3, 0.2), (0.9, 0.4, 0.2), (0.85, 0.4, 0.2), (0.75, 0.45, 0.2)],
        "imagenet": [(1, 0.4, 1), (0.8, 0.6, 1), (0.7, 0.7, 1), (0.65, 0.7, 1), (0.6, 0.75, 1)],
    },
    "fog": {
        "cifar": [(0.2, 3), (0.5, 3), (0.75, 2.5), (1, 2), (1.5, 1.75)],
        "imagenet": [(1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4)],
    },
    "brightness": {"cifar": [0.05, 0.1, 0.15, 0.2, 0.3], "imagenet": [0.1, 0.2, 0.3, 0.4, 0.5]},
    "contrast": {"cifar": [0.75, 0.5, 0.4, 0.3, 0.15], "imagenet": [0.4, 0.3, 0.2, 0.1, 0.05]},
    "elastic_transform": {
        "cifar": [
            (1, 0, 0, 0.08),
            (1, 0.05, 0.2, 0.07),
            (1, 0.08, 0.06, 0.06),
            (1, 0.1, 0.04, 0.05),
            (1, 0.1, 0.03, 0.03),
        ],
        "imagenet": [
            (_ELASTIC_UNIT, 2, 0.7, 0.1),
            (_ELASTIC_UNIT, 2, 0.08, 0.2),
            (_ELASTIC_UNIT, 0.05, 0.01, 0.02),
            (_ELASTIC_UNIT, 0.07, 0.01, 0.02),
            (_ELASTIC_UNIT, 0.12, 0.01, 0.02),
        ],
    },
    "pixelate": {"cifar": [0.95, 0.9, 0.85, 0.75, 0.65], "imagenet": [0.6, 0.5, 0.4, 0.3, 0.25]},
    "jpeg_compression": {"cifar": [80, 65, 58, 50, 40], "imagenet": [25, 18, 15, 10, 7]},
}
CORRUPTIONS = tuple(CONSTANTS)
SEVERITIES = 5


class CorruptedSet(ImageSet):
    """Images under one corruption, which can also be had at its other severities."""

    severity: int

    def at_severity(self, severity: int) -> Self:
        raise NotImplementedError

    def clean_identity(self, rows: Tensor) -> str:
        """Equal for two sets whose `rows` are corruptions of the same clean images."""
        return self.origin["source"]


def corrupt(image: Array, name: str, severity: int, preset: str, rng: Generator) -> NDArray[np.uint8]:
    constants = CONSTANTS[name][preset][severity - 1]
    return _as_bytes(globals()[name](image, rng, *np.atleast_1d(constants).tolist()))


def gaussian_noise(x: Array, rng: Generator, std: float) -> Array:
    return x + rng.normal(0, std, x.shape)


def shot_noise(x: Array, rng: Generator, photons: float) -> Array:
    return rng.poisson(x * photons) / photons


def impulse_noise(x: Array, rng: Generator, fraction: float) -> Array:
    draw = rng.random(x.shape)
    return np.where(draw < fraction, draw < fraction / 2, x)


def defocus_blur(x: Array, rng: Generator, radius: float, softness: float) -> Array:
    kernel = filters.disk(radius, softness)
    reach = len(kernel) // 2
    padded = np.pad(x, ((reach, reach), (reach, reach), (0, 0)), mode="reflect")
    return scipy.signal.fftconvolve(padded, kernel[:, :, None], mode="valid", axes=(0, 1))


def glass_blur(x: Array, rng: Generator, sigma: float, reach: float, passes: float) -> Array:
    x = filters.gaussian(x, sigma)
    for _ in range(int(passes)):
        x = filters.scatter(x, int(reach), rng.integers(-int(reach), int(reach), (2, *x.shape[:2])))
    return filters.gaussian(x, sigma)


def motion_blur(x: Array, rng: Generator, radius: float, sigma: float) -> Array:
    return filters.streak(x, int(radius), sigma, rng.uniform(-45, 45))


def zoom_blur(x: Array, rng: Generator, stop: float, step: float) -> Array:
    factors = np.arange(1, stop, step).tolist()  # rounding lets some ranges reach `stop`, as in the published code
    return sum((filters.zoom(x, factor) for factor in factors), x) / (len(factors) + 1)


def snow(
    x: Array,
    rng: Generator,
    mean: float,
    std: float,
    size: float,
    least: float,
    radius: float,
    sigma: float,
    keep: float,
) -> Array:
    flakes = filters.zoom(rng.normal(mean, std, (*x.shape[:2], 1)), size)
    flakes = filters.streak(np.where(flakes < least, 0, flakes.clip(0, 1)), int(radius), sigma, rng.uniform(-135, -45))
    whitened = np.maximum(x, 1.5 * _grey(x) + 0.5)
    return keep * x + (1 - keep) * whitened + flakes + flakes[::-1, ::-1]


def frost(x: Array, rng: Generator, keep: float, strength: float, scale: float) -> Array:
    height, width, channels = x.shape
    picture = frost_picture(int(rng.integers(1, PICTURES + 1)), has_photographs(), scale, height, width)
    top, left = rng.integers(len(picture) - height), rng.integers(picture.shape[1] - width)
    ice = picture[top : top + height, left : left + width] / 255
    return keep * x + strength * (ice if channels == 3 else _grey(ice))


def fog(x: Array, rng: Generator, thickness: float, decay: float) -> Array:
    return (x + thickness * filters.plasma(x.shape[0], x.shape[1], decay, rng)) * x.max() / (x.max() + thickness)


def brightness(x: Array, rng: Generator, rise: float) -> Array:
    """Raises HSV's value, which is the largest channel."""
    value = x.max(axis=2, keepdims=True)
    return np.divide(x, value, out=np.ones_like(x), where=value > 0) * np.minimum(value + rise, 1)


def contrast(x: Array, rng: Generator, factor: float) -> Array:
    mean = x.mean(axis=(0, 1))
    return mean + factor * (x - mean)


def elastic_transform(x: Array, rng: Generator, unit: float, strength: float, smoothness: float, skew: float) -> Array:
    """An affine map that jolts three points, then a smooth random field. Lengths are fractions of `unit` sides."""
    size = np.array(x.shape[:2])
    length = unit * size.min()
    corners = size // 2 + max(size.min() // 3, 1) * np.array([[1, 1], [-1, 1], [-1, -1]])
    jolted = corners + rng.uniform(-skew, skew, (3, 2)) * length
    back = np.linalg.solve(np.c_[jolted, np.ones(3)], corners)
    grid = np.indices(x.shape[:2]).astype(float)
    x = filters.resample(x, np.tensordot(back[:2].T, grid, 1) + back[2, :, None, None], "mirror")
    sigma = smoothness * length
    field = scipy.ndimage.gaussian_filter(rng.uniform(-1, 1, grid.shape), (0, sigma, sigma), truncate=3)
    return filters.resample(x, grid + strength * length * field, "reflect")


def pixelate(x: Array, rng: Generator, factor: float) -> Array:
    image = _as_picture(x)
    small = image.resize((max(int(image.width * factor), 1), max(int(image.height * factor), 1)), Image.Resampling.BOX)
    return np.atleast_3d(np.asarray(small.resize(image.size, Image.Resampling.BOX))) / 255


def jpeg_compression(x: Array, rng: Generator, quality: int) -> Array:
    file = io.BytesIO()
    _as_picture(x).save(file, "JPEG", quality=quality)
    return np.atleast_3d(np.asarray(Image.open(file))) / 255


def _grey(x: Array) -> Array:
    return x if x.shape[2] == 1 else x @ [[0.299], [0.587], [0.114]]


def _as_bytes(x: Array) -> NDArray[np.uint8]:
    return (255 * x.clip(0, 1)).round().astype(np.uint8)


def _as_picture(x: Array) -> Image.Image:
    return Image.fromarray(_as_bytes(x if x.shape[2] == 3 else x[:, :, 0]))
