"""Plants look-alikes, and images that show no real one, to see which the check refuses."""

import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import shiftplug
from shiftplug._condensation.likeness import LIMIT, likeness
from shiftplug.toolkit import Whitening, pack, unpack

EACH = 4
Draw = Callable[[int], Tensor]  # that many real images of one class


def resized(images: Tensor, side: int) -> Tensor:
    return F.interpolate(images, side, mode="bilinear", antialias=True)


def texture(like: Tensor) -> Tensor:
    """Noise with the spectrum of photographs, and the standard deviation of `like`."""
    side = like.shape[-1]
    frequency = torch.hypot(torch.fft.fftfreq(side)[:, None], torch.fft.rfftfreq(side))
    noise = torch.fft.irfft2(torch.fft.rfft2(torch.randn_like(like)) / (16 * frequency).clamp(min=1), (side, side))
    return noise * like.std() / noise.std()


def textured(draw: Draw) -> Tensor:
    return (image := draw(1)) + 0.5 * texture(image)


def whitened(draw: Draw) -> Tensor:
    sample = draw(64) - 0.5
    return 0.5 + sample.std() * Whitening.fit(sample)(sample[:1])


def mirrored_crop(draw: Draw) -> Tensor:
    side = (image := draw(1)).shape[-1]
    part = int(side * (0.55 + 0.4 * torch.rand(())))
    top, left = torch.randint(side - part + 1, (2,))
    return resized(image[..., top : top + part, left : left + part], side).flip(3)


def mosaic(draw: Draw) -> Tensor:
    """The middle two thirds of four images, under texture."""
    side = (four := draw(4)).shape[-1]
    tiled = pack(resized(four[..., side // 6 : -(side // 6), side // 6 : -(side // 6)], side))
    return tiled + 0.3 * texture(tiled)


def patchwork(draw: Draw) -> Tensor:
    """Each of 7 x 7 cells is that of another image."""
    cells = torch.arange((images := draw(49)).shape[-1]) * 7 // images.shape[-1]
    return images.gather(0, ((7 * cells[:, None] + cells) % len(images)).expand_as(images[:1]))


def mean(count: int, draw: Draw) -> Tensor:
    return draw(count).mean(0, keepdim=True)


def neighbours(draw: Draw) -> Tensor:
    """The mean of the 30 that are nearest to one image, as a cluster's is."""
    rows = (images := draw(1000)).flatten(1)
    return images[(rows - rows[0]).norm(dim=1).argsort()[:30]].mean(0, keepdim=True)


KINDS: dict[str, Callable[[Draw], Tensor]] = {
    "copy": partial(mean, 1),
    "under texture": textured,
    "whitened": whitened,
    "mirrored crop": mirrored_crop,
    "mosaic": mosaic,
    "packed": lambda draw: unpack(pack(draw(4)))[:1],
    "patchwork": patchwork,
    **{f"mean of {count}": partial(mean, count) for count in (2, 3, 8, 16, 30)},
    "mean of 30 neighbours": neighbours,
    "noise": lambda draw: 0.5 + texture(draw(1)),
}


def main(data: str, *, root: str | None = None, size: int | None = None) -> None:
    """How often the check finds each kind of look-alike. Each is made four times from each class, of square images."""
    torch.manual_seed(0)
    real = shiftplug.ClassImages(shiftplug.load_data(data, split="train", root=root, size=size))
    labels = torch.arange(len(real)).repeat_interleave(EACH)
    images = torch.cat([make(partial(real.sample, int(label))) for make in KINDS.values() for label in labels])
    started = time.process_time()
    scores = likeness(images, labels.repeat(len(KINDS)), real)[0].view(len(KINDS), -1)
    print(f"{len(images)} images against {sum(real.counts):,} real ones: {time.process_time() - started:.1f} s")
    for name, own in zip(KINDS, scores, strict=True):
        print(f"{name:22} {(own > LIMIT).float().mean():4.0%} are look-alikes; the highest is {own.max():.2f}")
