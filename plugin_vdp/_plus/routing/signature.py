"""How an image looks, whatever it shows: its colour, its contrast, and the shape of its spectrum."""

from functools import lru_cache, reduce

import torch
from torch import Tensor

from plugin_vdp._plus.prompt.spectrum import band_means, bands, dct, frequencies

_CHUNK = 2**20  # values at once
JPEG_BLOCK = 8  # pixels


def signatures_of(images: Tensor) -> Tensor:
    """A row of features for each image: 26 for colour, and 16 for grey."""
    chunks = images.split(max(_CHUNK // images[0].numel(), 1))
    weights = wave_weights(images.shape[2:], images.device)
    return torch.cat([signatures_from(each, band_means(dct(each).square(), weights)) for each in chunks])


def signatures_from(images: Tensor, power: Tensor) -> Tensor:
    """The same, given the mean `power` of each image's waves under `wave_weights`."""
    return torch.cat([_tones(images), _spectrum(power), _blockiness(images)], dim=1)


@lru_cache(maxsize=4)
def usual_deviations(features: int, device: torch.device) -> Tensor:
    """Of each feature, between photographs of one domain."""
    channels = (features - 11) // 5
    tones = [0.4] * channels + [0.2] * (channels - 1) + [0.1, 0.17, 0.3]
    spectrum = [0.4, 0.45, 0.5, 0.7, 0.35, 0.2, 0.17, 0.2, 0.27, 0.45, 0.38] + [0.9, 0.6, 0.55] * (channels - 1)
    return torch.tensor([*tones, *spectrum, 0.25], device=device)


def _tones(images: Tensor) -> Tensor:
    """Colour; how much is clipped; and how unevenly detail is spread, which parts impulses and edges from grain."""
    means = 3 * images.mean((2, 3))  # on the scale of the logarithms
    detail = (images - images.roll(1, dims=3)).flatten(1)
    measures = [(images <= 0).flatten(1), (images >= 1).flatten(1), detail.abs(), detail.square()]
    black, white, size, power = (measure.float().mean(1, keepdim=True) for measure in measures)
    uneven = ((power + 1e-6) / (size.square() + 1e-6)).log()
    return torch.cat([means, means.diff(dim=1), 2 * black.sqrt(), 2 * white.sqrt(), uneven], dim=1)


def _spectrum(power: Tensor) -> Tensor:
    """Ratios between bands vary much less from image to image than the bands do, so they show smaller shifts."""
    levels = (power + 1e-6).log() / 2
    brightness, colour = levels[:, 0], levels[:, 1:, 2::3] - levels[:, :1, 2::3]
    return torch.cat([brightness[:, 2::3], brightness.diff(dim=1), colour.flatten(1)], dim=1)


@lru_cache(maxsize=2)
def wave_weights(size: torch.Size, device: torch.device) -> Tensor:
    """The bands, then the fine waves that run down, across and diagonally."""
    like = torch.empty(0, 0, *size, device=device)
    down, across, radius = frequencies(like)
    fine = torch.stack([(radius > 0.4) & (down > 2 * across), (radius > 0.4) & (across > 2 * down), radius > 1], dim=2)
    return torch.cat([bands(like), fine.float()], dim=2)


def _blockiness(images: Tensor) -> Tensor:
    """How much stronger edges are between JPEG's blocks than a pixel to either side."""
    grey, jumps = reduce(torch.add, images.unbind(1)) / images.shape[1], []  # ONNX Runtime's mean is slower
    for profile in (grey.diff(dim=1).abs().mean(2), grey.diff(dim=2).abs().mean(1)):
        strength = (profile + 1e-3).log()
        jumps.append((2 * strength[:, 1:-1] - strength[:, :-2] - strength[:, 2:])[:, JPEG_BLOCK - 2 :: JPEG_BLOCK])
    between = torch.cat(jumps, dim=1)
    return between.sum(1, keepdim=True) / max(between.shape[1], 1)
