"""Image statistics: an image's colour, clipping, contrast, spectrum and JPEG blocks, whatever it shows.

Saved states hold these features, so a change to any of them needs a migration.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shiftplug._data.shifts.dct import CACHE_VALUES, cached_constant, dct, dct_bands, dct_frequencies

_JPEG_BLOCK = 8  # pixels
_MAX_WHOLE_PIXELS, _CROP_PIXELS = 2**21, 2**19  # a classifier's frames are left whole up to 1080p
_SIDE_MULTIPLE = 64  # of a crop, which any network's strides divide


def image_statistics(images: Tensor) -> Tensor:
    """The colour, clipping, contrast, spectrum and JPEG blocks of float32 `images` (N, C, H, W). It can be exported.

    Returns:
        A row of features for each image: 26 for colour, and 16 for grey.

    Example:
        >>> image_statistics(images).shape
        torch.Size([12, 26])
    """
    if torch.compiler.is_compiling() or not images.is_cpu or images.numel() <= CACHE_VALUES:
        return _features(images)
    return torch.cat([_features(chunk) for chunk in images.split(max(CACHE_VALUES // images[0].numel(), 1))])


@cached_constant
def usual_std(features: int, device: torch.device) -> Tensor:
    """The standard deviation of each image statistic between photographs of one domain, on `device`.

    Returns:
        As many values as there are `features`.

    Example:
        >>> (image_statistics(images) / usual_std(26, images.device)).shape
        torch.Size([12, 26])
    """
    channels = (features - 11) // 5
    tones = [0.4] * channels + [0.2] * (channels - 1) + [0.1, 0.17, 0.3]
    spectrum = [0.4, 0.45, 0.5, 0.7, 0.35, 0.2, 0.17, 0.2, 0.27, 0.45, 0.38] + [0.9, 0.6, 0.55] * (channels - 1)
    return torch.tensor([*tones, *spectrum, 0.25], device=device)


def usual_means(features: int) -> Tensor:
    """Two rows: the mean image statistics of clean photographs of 32 pixels (CIFAR-10), and of 128 (Imagewoof)."""
    channels = (features - 11) // 5
    tones = [1.4] * channels + [-0.08] * (channels - 1) + [0.04, 0.08, 1.08]
    small = [-0.05, -2.79, -3.74, -0.33, -0.62, -0.78, -0.94, -1.02, 0.66, -0.07, -1.53]
    large = [0.76, -3.19, -4.39, -0.62, -0.99, -1.24, -1.42, -1.29, 0.44, 0.0, -1.64]
    small += [-1.72, -2.1, -2.22, -2.6, -2.56, -2.41] * channels
    large += [-1.73, -2.71, -2.01, -2.7, -2.92, -2.06] * channels
    spectra = torch.tensor([small, large], device="cpu")[:, : 8 + 3 * channels]
    spectra[:, :3] += math.log(channels / 3) / 2  # brightness adds up over the channels
    return torch.cat([spectra.new_tensor([tones] * 2), spectra, spectra.new_zeros(2, 1)], dim=1)


def crop_size(size: Sequence[int], dense: bool) -> tuple[int, int]:
    """How much of a frame of `size` to look at. `dense` says that the model predicts masks or boxes.

    Returns:
        A height and width for `middle_crop`. It is `size` itself, unless the frame is large.

    Example:
        >>> crop_size((1080, 1920), dense=True), crop_size((1080, 1920), dense=False)
        ((512, 960), (1080, 1920))
    """
    height, width = size
    if height * width <= (_CROP_PIXELS if dense else _MAX_WHOLE_PIXELS):
        return height, width
    scale = math.sqrt(_CROP_PIXELS / (height * width))
    height, width = (min(max(int(side * scale) // _SIDE_MULTIPLE, 1) * _SIDE_MULTIPLE, side) for side in size)
    return height, width


def middle_crop(frames: Tensor, size: Sequence[int]) -> Tensor:
    """The middle of `frames` (N, C, H, W), at `size`. A side that is too short goes on as its mirror image.

    So frames of many sizes share a domain, and a large frame costs no more than a small one. Resizing would change
    the noise and the blur.

    Returns:
        Frames of that height and width.

    Example:
        >>> middle_crop(images, (4, 16)).shape
        torch.Size([12, 3, 4, 16])
    """
    for dim, wanted in enumerate(size, start=2):
        side = frames.shape[dim]
        if side > wanted:
            start = (side - wanted) // (2 * _JPEG_BLOCK) * _JPEG_BLOCK  # so that JPEG's grid stays where it was
            frames = frames.narrow(dim, start, wanted).contiguous()
        elif side < wanted:
            places = torch.arange(wanted, device=frames.device) % (2 * side)
            frames = frames.index_select(dim, places.minimum(2 * side - 1 - places))
    return frames


def _features(images: Tensor) -> Tensor:
    return torch.cat([*_tones(images), *_spectrum(images), _blockiness(images)], dim=1)


def _tones(images: Tensor) -> list[Tensor]:
    """Colour; how much is clipped; and how unevenly detail is spread, which tells impulses and edges from grain."""
    means = 3 * images.mean((2, 3))  # on the scale of the logarithms
    values = images.flatten(1)
    black, white = (1 - each.clamp(min=0).sign() for each in (values, 1 - values))  # faster than comparisons
    detail = (images - images.roll(1, dims=3)).flatten(1)
    black, white, size, power = (each.mean(1, keepdim=True) for each in (black, white, detail.abs(), detail.square()))
    uneven = ((power + 1e-6) / (size.square() + 1e-6)).log()
    return [means, means.diff(dim=1), 2 * black.sqrt(), 2 * white.sqrt(), uneven]


def _spectrum(images: Tensor) -> list[Tensor]:
    """Ratios between bands vary much less from image to image than the bands do, so they show smaller shifts."""
    power = dct(images).square().flatten(2) @ _band_weights(images.shape[2], images.shape[3], images.device)
    levels = (power + 1e-6).log() / 2
    brightness, colour = levels[:, 0], levels[:, 1:, 2::3] - levels[:, :1, 2::3]
    return [brightness[:, 2::3], brightness.diff(dim=1), colour.flatten(1)]


@cached_constant
def _band_weights(height: int, width: int, device: torch.device) -> Tensor:
    """(H * W, 9): they average each band, and then the high frequencies that are vertical, horizontal and diagonal."""
    vertical, horizontal, radial = dct_frequencies(height, width, device)
    high = radial > 0.4
    directions = torch.stack([high & (vertical > 2 * horizontal), high & (horizontal > 2 * vertical), radial > 1], 2)
    weights = torch.cat([dct_bands(height, width, device), directions.float()], dim=2).flatten(0, 1)
    return weights / weights.sum(0).clamp(min=1e-6)


def _blockiness(images: Tensor) -> Tensor:
    """How much stronger edges are between JPEG's blocks than a pixel to either side."""
    first, *others = images.unbind(1)
    grey, jumps = sum(others, first) / images.shape[1], []  # ONNX Runtime's mean is slower
    for profile in (grey.diff(dim=1).abs().mean(2), grey.diff(dim=2).abs().mean(1)):
        strength = (profile + 1e-3).log()
        jumps.append((2 * strength[:, 1:-1] - strength[:, :-2] - strength[:, 2:])[:, _JPEG_BLOCK - 2 :: _JPEG_BLOCK])
    between = torch.cat(jumps, dim=1)
    return between.sum(1, keepdim=True) / max(between.shape[1], 1)
