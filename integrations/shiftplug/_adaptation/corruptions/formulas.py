"""The 15 corruptions of Hendrycks and Dietterich (ICLR 2019), for grey or colour images of any size.

Each takes a float HWC image, a generator, and the constants of one severity from `severities`.
"""

import io

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from shiftplug._adaptation.corruptions import filters
from shiftplug._adaptation.corruptions.filters import Array
from shiftplug._adaptation.corruptions.frost import PICTURES, frost_picture, has_photographs
from shiftplug._adaptation.corruptions.severities import CONSTANTS


def corrupt(image: Array, name: str, severity: int, preset: str, rng: Generator) -> NDArray[np.uint8]:
    constants = CONSTANTS[name][preset][severity - 1]
    return _as_bytes(globals()[name](image, rng, *np.atleast_1d(constants).tolist()))


def gaussian_noise(x: Array, rng: Generator, std: float) -> Array:
    return x + rng.normal(0, std, x.shape)


def shot_noise(x: Array, rng: Generator, photons: float) -> Array:
    return rng.poisson(x * photons) / photons


def impulse_noise(x: Array, rng: Generator, share: float) -> Array:
    draw = rng.random(x.shape)
    return np.where(draw < share, draw < share / 2, x)


def defocus_blur(x: Array, rng: Generator, radius: float, softness: float) -> Array:
    return filters.disk_blur(x, radius, softness)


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
    """An affine map that jolts three points, then a smooth random field. Lengths are shares of `unit` sides."""
    size = np.array(x.shape[:2])
    length = unit * size.min()
    corners = size // 2 + max(size.min() // 3, 1) * np.array([[1, 1], [-1, 1], [-1, -1]])
    jolted = corners + rng.uniform(-skew, skew, (3, 2)) * length
    back = np.linalg.solve(np.c_[jolted, np.ones(3)], corners)
    grid = np.indices(x.shape[:2]).astype(float)
    x = filters.resample(x, np.tensordot(back[:2].T, grid, 1) + back[2, :, None, None], "mirror")
    sigma = smoothness * length
    field = ndimage.gaussian_filter(rng.uniform(-1, 1, grid.shape), (0, sigma, sigma), truncate=3)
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
