"""Writes the data that the results use. Its corruptions are regenerated, and fixed so that the streams never change."""

import io
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from numpy.random import Generator, default_rng
from numpy.typing import NDArray
from PIL import Image, ImageOps
from scipy import ndimage

import shiftplug
from shiftplug.toolkit import seeded

Images = NDArray[Any]  # NHWC: bytes, or floats from 0 to 1
Domain = tuple[str, Images, NDArray[np.int64]]

SIDE = 32
DOMAIN_IMAGES, WALKED = 2000, 10_000  # each domain takes the next images, and they wrap around
SCENES, FRAMES, SWAY = 80, 24, 2


def as_bytes(images: Images) -> Images:
    return np.rint(255 * images.clip(0, 1)).astype(np.uint8)


def _padded(images: Images, pixels: int, mode: Any) -> Images:
    return np.pad(images, [(0, 0), (pixels, pixels), (pixels, pixels), (0, 0)], mode)


def _window(images: Images, top: int, left: int) -> Images:
    return images[..., top : top + SIDE, left : left + SIDE, :]


def _by_pillow(change: Callable[[Image.Image], Image.Image]) -> Callable[[Images, Generator], Images]:
    return lambda images, _: np.array([change(Image.fromarray(image)) for image in as_bytes(images)]) / 255


def _impulses(images: Images, random: Generator) -> Images:
    chance = random.random(images.shape)
    return np.select([chance < 0.035, chance > 0.965], [0, 1], images)


def _defocused(images: Images, _: Generator) -> Images:
    padded = _padded(images, 1, "reflect")
    return sum(_window(padded, top, left) for top, left in np.ndindex(3, 3)) / 9


def _smeared(images: Images, random: Generator) -> Images:
    steps = np.arange(8)
    weights = np.exp(-(steps**2) / 12.5)  # half a Gaussian of deviation 2.5
    angles = np.radians(random.uniform(-45, 45, (len(images), 1)))
    tops, lefts = (8 + np.rint(steps * along(angles)).astype(int) for along in (np.sin, np.cos))
    return np.array(
        [
            sum(weight * _window(image, *place) for weight, *place in zip(weights / weights.sum(), *path, strict=True))
            for image, *path in zip(_padded(images, 8, "edge"), tops, lefts, strict=True)
        ]
    )


def _brightened(images: Images, _: Generator) -> Images:
    """Adds to the value of HSV."""
    value = images.max(axis=3, keepdims=True)
    return np.where(value == 0, 0.3, images * (value + 0.3).clip(max=1) / value.clip(min=1e-9))


def _flattened(images: Images, _: Generator) -> Images:
    means = images.mean(axis=(1, 2), keepdims=True)
    return (images - means) * 0.15 + means


def _through_jpeg(image: Image.Image) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=40)
    return Image.open(file)


CORRUPTIONS: dict[str, Callable[[Images, Generator], Images]] = {
    "gaussian_noise": lambda images, random: images + random.normal(0, 0.1, images.shape),
    "impulse_noise": _impulses,
    "defocus_blur": _defocused,
    "motion_blur": _smeared,
    "brightness": _brightened,
    "contrast": _flattened,
    "pixelate": _by_pillow(lambda image: image.resize((20, 20), Image.BOX).resize((SIDE, SIDE), Image.BOX)),
    "jpeg_compression": _by_pillow(_through_jpeg),
}
CONDITIONS = {"clean": None, "noise": "gaussian_noise", "contrast": "contrast", "impulses": "impulse_noise"}
CONDITIONS |= {"clean_again": None}


def stream(images: Images, labels: NDArray[np.int64], seed: int) -> Iterator[Domain]:
    random = default_rng(seed)
    for index, (name, corrupt) in enumerate(CORRUPTIONS.items()):
        rows = np.arange(index * DOMAIN_IMAGES, (index + 1) * DOMAIN_IMAGES) % WALKED
        yield name, as_bytes(corrupt(images[rows] / 255, random)), labels[rows]


def video(images: Images, labels: NDArray[np.int64], seed: int) -> Iterator[Domain]:
    """Each image is a scene that takes a random walk. Every frame has noise of its own."""
    random = default_rng(seed)
    for index, (name, corruption) in enumerate(CONDITIONS.items()):
        rows = slice(index * SCENES, (index + 1) * SCENES)
        walks = SWAY + random.integers(-1, 2, (SCENES, FRAMES, 2)).cumsum(axis=1).clip(-SWAY, SWAY)
        scenes = zip(_padded(images[rows] / 255, SWAY, "reflect"), walks, strict=True)
        frames = np.array([_window(scene, *place) for scene, walk in scenes for place in walk])
        yield (
            name,
            as_bytes(CORRUPTIONS[corruption](frames, random) if corruption else frames),
            labels[rows].repeat(FRAMES),
        )


def cifar10(root: Path, split: str) -> tuple[Images, NDArray[np.int64]]:
    if not (file := root / "cifar10" / f"{split}.npz").exists():
        data = shiftplug.load_data("cifar10", split=split, root=root)
        images = data.read(torch.arange(len(data))).permute(0, 2, 3, 1)
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(file, images=images.numpy(), labels=data.labels.numpy(), classes=data.classes)
    saved = np.load(file)
    return saved["images"], saved["labels"]


def cifar_streams(root: Path) -> None:
    """Write cifar10/, unless it is there, and from it stream/, video/, tuning/ and tuning-video/.

    The corruptions have CIFAR-10-C's constants at severity 5, and are simpler than those of `--corrupt`.
    """
    train, test = cifar10(root, "train"), cifar10(root, "test")
    folders = {"stream": stream(*test, 0), "video": video(*test, 0)}
    folders |= {"tuning": stream(*train, 1), "tuning-video": video(*train, 1)}
    for folder, domains in folders.items():
        (root / folder).mkdir(exist_ok=True)
        for number, (name, images, labels) in enumerate(domains, start=1):
            np.savez(root / folder / f"{number}_{name}.npz", images=images, labels=labels)
        print(root / folder)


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


def other_shifts(source: str, out: Path, *, split: str = "test", images: int = 2000, later: bool = False) -> None:
    """Write 14 shifts that are not among the 15 corruptions; or with --later, 8 that a rehearsal lacks."""
    data, rng = shiftplug.load_data(source, split=split), np.random.default_rng(0)
    out.mkdir(parents=True, exist_ok=True)
    for index, shift in enumerate(LATER if later else TUNED + LEFT_OUT):
        rows = (torch.arange(images) + index * images) % len(data)
        shifted = shift(data.batch(rows).permute(0, 2, 3, 1).double().numpy(), rng)
        pixels = (255 * shifted.clip(0, 1)).round().astype(np.uint8)
        np.savez(out / f"{index + 1}_{shift.__name__}.npz", images=pixels, labels=data.labels[rows].numpy())


def cut_folder(source: Path, out: Path, *, per_class: int, skip: int = 0, side: int | None = None) -> None:
    """Copy a few random images of each class, after --skip of them, with a shorter side of at most --side."""
    for folder in sorted(filter(Path.is_dir, source.iterdir())):
        files = sorted(folder.glob("[!.]*.*"))
        Random(0).shuffle(files)
        (out / folder.name).mkdir(parents=True, exist_ok=True)
        for file in files[skip : skip + per_class]:
            image = Image.open(file).convert("RGB")
            if side and min(image.size) > side:
                image = ImageOps.cover(image, (side, side), Image.Resampling.BICUBIC)
            image.save(out / folder.name / f"{file.stem}.png")


def spare_photos(folder: Path, out: Path, *, count: int = 64) -> None:
    """Copy the photographs that `evaluate` takes last, so that calibration shares none with a short run."""
    photos = shiftplug.load_data(folder)
    with seeded(0, 0):  # as evaluate shuffles them, with seed 0
        rows = photos.order()[-count:]
    out.mkdir(parents=True, exist_ok=True)
    for row in rows.tolist():
        shutil.copy(folder / photos.files[row], out)
