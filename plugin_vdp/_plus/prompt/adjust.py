"""The learned part of a prompt: `theta`, a few dozen numbers for the spectrum, the tone and the border.

Saved states hold `theta`, so a change to its layout or to a factor here needs a migration. The factors make a step of
one size change an image about equally in every number.
"""

import math

import torch
from torch import Tensor

from shiftplug.toolkit import cached_constant, dct, dct_bands, dct_frequencies, inverse_dct

_BANDS = 6  # as many as `dct_bands` has
_GRID = 4  # knots along each axis of the spectrum, for what depends on direction
_BORDER = 1 / 32  # of a side: one pixel of a CIFAR image, which a network's zero padding reaches


def _sizes(channels: int) -> dict[str, int]:
    spectrum = {"contrast": 1, "bands": _BANDS, "saturation": 1, "colour bands": _BANDS, "grid": _GRID**2}
    return spectrum | {"gain": channels, "offset": channels, "curve": 3, "frame": 1}


def zero_theta(images: Tensor) -> Tensor:
    """The `theta` that changes nothing in such images."""
    return torch.zeros(sum(_sizes(images.shape[1]).values()), device=images.device)


def split(theta: Tensor) -> dict[str, Tensor]:
    """The numbers, which are the last dimension, by name and as views."""
    sizes = _sizes((theta.shape[-1] - sum(_sizes(0).values())) // 2)
    return dict(zip(sizes, theta.split(list(sizes.values()), dim=-1), strict=True))


def adjust(images: Tensor, thetas: Tensor, mean: Tensor) -> Tensor:
    """With one row of `thetas`, or a row for each image. The gains turn about `mean` (1, C, 1, 1)."""
    return apply_tables(images, *tables_of(thetas, mean, *images.shape[2:]))


def tables_of(thetas: Tensor, mean: Tensor, height: int, width: int) -> tuple[Tensor, ...]:
    """The arguments of `apply_tables` for images of this size, with a row for each of `thetas`."""
    t = split(thetas)
    gains = _log_gains(t, height, width).exp()
    gain, offset = (t["gain"] / 2).exp()[..., None, None], mean + t["offset"][..., None, None] / 5
    # sin(x) / 5, sin(2x) / 10 and sin(3x) / 15 are each sin(x) times a polynomial in cos(x).
    curve = t["curve"] @ thetas.new_tensor([[1 / 5, 0, 0], [0, 1 / 5, 0], [-1 / 15, 0, 4 / 15]])
    down, across = (1 + t["frame"] * _border(side, thetas.device) for side in (height, width))
    return mean, gains, gain, offset, curve[..., None, None], down[:, None, :, None] * across[:, None, None]


def apply_tables(
    images: Tensor, mean: Tensor, gains: Tensor, gain: Tensor, offset: Tensor, curve: Tensor, border: Tensor
) -> Tensor:
    """Scale each DCT coefficient, then each channel; bend the tones between black and white; and scale the border."""
    images = offset.addcmul(inverse_dct(dct(images - mean) * gains), gain).clamp(0, 1)
    angle, (constant, linear, quadratic) = math.pi * images, curve.split(1, dim=1)
    cosine = angle.cos()
    bend = constant.addcmul(cosine, linear.addcmul(cosine, quadratic))
    return images.addcmul(angle.sin(), bend).clamp(0, 1) * border


def _log_gains(t: dict[str, Tensor], height: int, width: int) -> Tensor:
    """Of each DCT coefficient: (rows, C, H, W). The first channel is brightness, and the others are colour."""
    device, channels = t["grid"].device, t["gain"].shape[1]
    weights = _weights(height, width, device)
    by_band = torch.stack([t["contrast"] + t["bands"], t["colour bands"]]) @ weights[:-1].flatten(1)
    brightness, colour = by_band.unflatten(2, (height, width))
    directed = _knots(height, device) @ t["grid"].unflatten(1, (_GRID, _GRID)) @ _knots(width, device).T
    brightness = brightness.addcmul(directed, weights[-1])
    colour = brightness + colour + t["saturation"][..., None]
    return torch.stack([brightness, *[colour] * (channels - 1)], dim=1)


@cached_constant
def _weights(height: int, width: int, device: torch.device) -> Tensor:
    """Each DCT coefficient's weight in each band, and last in the grid, where it grows with the frequency."""
    radial = dct_frequencies(height, width, device)[2]
    return torch.cat([dct_bands(height, width, device).movedim(2, 0), 2 * radial.clamp(max=1)[None]])


@cached_constant
def _knots(side: int, device: torch.device) -> Tensor:
    """(side, knots): the weights that interpolate linearly between the grid's knots."""
    positions = torch.arange(side, device=device)[:, None] / side * (_GRID - 1)
    return (1 - (positions - torch.arange(_GRID, device=device)).abs()).clamp(min=0)


@cached_constant
def _border(side: int, device: torch.device) -> Tensor:
    """2 at both ends of a side, and falling to 0 within the border."""
    index = torch.arange(side, device=device)
    return 2 * (1 - torch.minimum(index, side - 1 - index) / (side * _BORDER)).clamp(min=0)


def describe(theta: Tensor, mean: Tensor) -> list[str]:
    """Its clear effects, in a few words each."""
    t, grey = split(theta), mean.expand(1, -1, 3, 3)
    coarse, fine = (t["contrast"][0] + t["gain"].mean() / 2 + t["bands"][band] for band in (1, -2))
    brightness = adjust(grey, theta[None], mean)[..., 1, 1].mean()
    factors = {
        ("brightens", "darkens"): (brightness + 1 / 255) / (mean.mean() + 1 / 255),
        ("raises contrast", "lowers contrast"): coarse.exp(),
        ("sharpens", "softens"): (fine - coarse).exp(),
        ("lightens border", "darkens border"): (1 + 2 * t["frame"][0]).clamp(min=0.01),
    }
    phrases = []
    for (up, down), factor in factors.items():
        words, times = (up, float(factor)) if factor > 1 else (down, 1 / float(factor))
        if times >= 1.15:
            phrases.append(f"{words} {float(f'{times:.2g}'):g} times")
    return phrases or ["adjusts tone and spectrum"]
