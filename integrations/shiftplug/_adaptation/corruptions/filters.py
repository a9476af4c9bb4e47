"""The image operations that corruptions are made of. Images are float HWC arrays."""

import functools
import math

import numpy as np
import scipy  # its submodules are slow to import, and load on first use
from numpy.random import Generator
from numpy.typing import NDArray

Array = NDArray[np.float64]


def gaussian(image: Array, sigma: float) -> Array:
    return scipy.ndimage.gaussian_filter(image, (sigma, sigma, 0), mode="nearest")


@functools.cache
def disk(radius: float, softness: float) -> Array:
    """The published kernel. Softened against its own mirrored edge, the largest ones sum to a little over 1."""
    reach = max(8, int(radius))
    down, across = np.ogrid[-reach : reach + 1, -reach : reach + 1]
    disk = np.hypot(down, across) <= radius
    return scipy.ndimage.gaussian_filter(disk / disk.sum(), softness, mode="mirror", radius=1 if radius <= 8 else 2)


def streak(image: Array, radius: int, sigma: float, degrees: float) -> Array:
    """ImageMagick's motion blur: half a Gaussian along a ray from each pixel."""
    steps = np.arange(2 * radius + 1)
    weights = np.exp(-(steps**2) / (2 * sigma**2))
    reach, (height, width) = 2 * radius, image.shape[:2]
    padded = np.pad(image, ((reach, reach), (reach, reach), (0, 0)), mode="edge")
    blurred = np.zeros_like(image)
    for step, weight in enumerate(weights / weights.sum()):
        top = reach + math.ceil(step * math.sin(math.radians(degrees)) - 0.5)
        left = reach + math.ceil(step * math.cos(math.radians(degrees)) - 0.5)
        blurred += weight * padded[top : top + height, left : left + width]
    return blurred


def zoom(image: Array, factor: float) -> Array:
    """Enlarge the centre bilinearly, and keep the size."""
    (above, below, down), (left, right, across) = (_zoom_taps(side, factor) for side in image.shape[:2])
    rows = image[above] + down[:, None, None] * (image[below] - image[above])
    return rows[:, left] + across[:, None] * (rows[:, right] - rows[:, left])


@functools.cache
def _zoom_taps(side: int, factor: float) -> tuple[NDArray[np.intp], NDArray[np.intp], Array]:
    """Along one axis: the two pixels that each new one lies between, and how far from the first."""
    kept = math.ceil(side / factor)
    enlarged = round(kept * factor)
    places = (side - kept) // 2 + np.linspace(0, kept - 1, enlarged)[(enlarged - side) // 2 :][:side]
    first = places.astype(np.intp)
    return first, np.minimum(first + 1, side - 1), places - first


def scatter(image: Array, reach: int, offsets: NDArray[np.int64]) -> Array:
    """From the last pixel to the first, each takes the value of the one at its offset (2 x H x W).

    The published code means to swap the two, but copies: the official images were made so.
    """
    height, width = image.shape[:2]
    own = np.arange(height * width).reshape(height, width)
    inner = np.zeros((height, width), bool)
    inner[reach + 1 : height - reach + 1, reach + 1 : width - reach + 1] = True
    source = np.where(inner, own + offsets[0] * width + offsets[1], own).ravel()
    # A later pixel has already been replaced, so follow such links to their end, doubling the stride each time.
    link = np.maximum(source, own.ravel())
    while not np.array_equal(further := link[link], link):
        link = further
    return image.reshape(height * width, -1)[source[link]].reshape(image.shape)


def plasma(height: int, width: int, decay: float, rng: Generator) -> Array:
    """A cloud from 0 to 1, by the diamond-square algorithm on a torus."""
    side = 1 << max(height - 1, width - 1, 1).bit_length()
    field, amplitude = np.zeros((1, 1)), 1.0
    while len(field) < side:
        noise = rng.uniform(-amplitude, amplitude, (3, *field.shape))
        right, below = np.roll(field, -1, 1), np.roll(field, -1, 0)
        centres = (field + right + below + np.roll(right, -1, 0)) / 4 + noise[0]
        finer = np.empty((2 * len(field),) * 2)
        finer[::2, ::2], finer[1::2, 1::2] = field, centres
        finer[::2, 1::2] = (field + right + centres + np.roll(centres, 1, 0)) / 4 + noise[1]
        finer[1::2, ::2] = (field + below + centres + np.roll(centres, 1, 1)) / 4 + noise[2]
        field, amplitude = finer, amplitude / decay**2
    return ((field - field.min()) / np.ptp(field))[:height, :width, None]


def resample(image: Array, places: Array, mode: str) -> Array:
    """The image at `places` (2 x H x W, down then across), bilinearly."""
    planes = image.transpose(2, 0, 1)
    return np.dstack([scipy.ndimage.map_coordinates(plane, places, order=1, mode=mode) for plane in planes])
