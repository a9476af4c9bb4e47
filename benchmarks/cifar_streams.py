"""Writes the CIFAR-10 data that the results use: cifar10/, and from it stream/, video/, tuning/ and tuning-video/.

python benchmarks/cifar_streams.py $D

It downloads CIFAR-10 unless cifar10/ is there. The corruptions are regenerated, with CIFAR-10-C's constants at severity
5. They are simpler than those of `--corrupt`, and are fixed here so that the streams never change.
"""

import argparse
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.random import Generator, default_rng
from numpy.typing import NDArray
from PIL import Image

import shiftplug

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    root = parser.parse_args().root

    train, test = cifar10(root, "train"), cifar10(root, "test")
    folders = {"stream": stream(*test, 0), "video": video(*test, 0)}
    folders |= {"tuning": stream(*train, 1), "tuning-video": video(*train, 1)}
    for folder, domains in folders.items():
        (root / folder).mkdir(exist_ok=True)
        for number, (name, images, labels) in enumerate(domains, start=1):
            np.savez(root / folder / f"{number}_{name}.npz", images=images, labels=labels)
        print(root / folder)


if __name__ == "__main__":
    main()
