"""The steps of a prompt that learn nothing: repairs of faults that the images alone reveal, denoising, and exposure."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from shiftplug.toolkit import cached_constant, dct, dct_frequencies, dct_matrix, inverse_dct

PATCH = 4  # pixels a side; a smaller image cannot be repaired
_MARGIN = PATCH - 1
_THRESHOLD = 2.7  # in standard deviations of the noise, as in the paper: a coefficient of this size is halved
_HALVE_FROM = 64  # a side this long is also denoised at half its size, where noise outlasts the patches
_MEDIAN_IN_STD = 0.6745  # the median magnitude of Gaussian noise
_MEDIAN_VALUES = 2**11  # about as many give the noise level to within 3%
_STRIP_VALUES = 2**15  # of an image at once, so that their 16 coefficients each stay in a CPU's cache
_MAX_STRIPS = 8  # in an exported graph, which holds a copy of the code for each, and on a GPU


def denoise(images: Tensor) -> Tensor:
    """By shrinkage in a sliding DCT (Yu and Sapiro, 2011), at a noise level that each image itself gives."""
    colour = dct_matrix(images.shape[1], images.device)
    planes = _at_all_scales((colour @ images.flatten(2)).view_as(images))
    return (colour.T @ planes.flatten(2)).view_as(images)


def noise_level(images: Tensor) -> Tensor:
    """The standard deviation of white noise in each channel (Donoho and Johnstone, 1994): (N, C, 1, 1)."""
    return torch.cat([_median(_coefficient(image, PATCH - 1).abs()) for image in images.split(1)]) / _MEDIAN_IN_STD


def _at_all_scales(planes: Tensor) -> Tensor:
    fine = _shrink(planes)
    if min(planes.shape[2:]) < _HALVE_FROM:
        return fine
    coarse = _at_all_scales(F.avg_pool2d(planes, 2))
    return fine + F.interpolate(coarse - F.avg_pool2d(fine, 2), planes.shape[2:], mode="bilinear")


def _shrink(planes: Tensor) -> Tensor:
    """Each pixel becomes the mean of the shrunk patches that hold it."""
    padded = F.pad(planes, (_MARGIN,) * 4, mode="reflect")
    limits = _fourth_power(_thresholds(padded)).flatten(0, 1)[:, None] + 1e-20
    padded, (analysis, synthesis) = padded.flatten(0, 1)[:, None], _kernels(planes.device)
    strips, rows = [], _strip_rows(planes)
    for top in range(0, planes.shape[2], rows):
        coefficients = F.conv2d(padded[:, :, top : top + rows + 2 * _MARGIN], analysis)
        limit = limits[:, :, top : top + rows + _MARGIN]
        removed = coefficients.div_(_fourth_power(coefficients).add_(limit)).mul_(limit)
        strips.append(F.conv2d(removed, synthesis, groups=PATCH**2).sum(1))
    return planes - torch.cat(strips, dim=1).view_as(planes)


def _strip_rows(planes: Tensor) -> int:
    strips = math.ceil(math.prod(planes.shape[1:]) / _STRIP_VALUES)
    if torch.compiler.is_compiling() or not planes.is_cpu:
        strips = min(strips, _MAX_STRIPS)
    return max(math.ceil(planes.shape[2] / strips), 4 * PATCH)  # in a thinner strip, most work is on the margin


@cached_constant
def _kernels(device: torch.device) -> Tensor:
    """Those that give a patch's 16 DCT coefficients, and those that spread them back, but for the patch's mean."""
    cosines = dct_matrix(PATCH, device)
    analysis = (cosines[:, None, :, None] * cosines[None, :, None, :]).reshape(-1, PATCH, PATCH)
    synthesis = F.pad(analysis[1:].flip(1, 2), (0, 0, 0, 0, 1, 0)) / PATCH**2
    return torch.stack([analysis, synthesis])[..., None].movedim(4, 2)  # channels last: the faster layout, by far


def _thresholds(padded: Tensor) -> Tensor:
    """For each patch. Shot noise and speckle grow with brightness, so a line in it is fitted to the noise."""
    noise, brightness = _coefficient(padded, PATCH - 1).abs(), _coefficient(padded[:, :1], 0)
    std = _median(noise[..., _MARGIN:-_MARGIN, _MARGIN:-_MARGIN]) / _MEDIAN_IN_STD
    centred = brightness - _mean(brightness)
    slope = _mean(centred * noise) / (_mean(centred * centred) * _mean(noise) + 1e-12)
    return _THRESHOLD * std * (1 + slope * centred).clamp(0.2, 3.0)


def _coefficient(planes: Tensor, frequency: int) -> Tensor:
    """Each patch's DCT coefficient at this frequency both ways. A convolution with one kernel is slow and large."""
    scale = math.sqrt((2 if frequency else 1) / PATCH)
    weights = [scale * math.cos(math.pi / PATCH * frequency * (offset + 0.5)) for offset in range(PATCH)]
    for dim in (2, 3):
        shifted = [planes.narrow(dim, offset, planes.shape[dim] - _MARGIN) for offset in range(PATCH)]
        planes = shifted[0] * weights[0]
        for each, weight in zip(shifted[1:], weights[1:], strict=True):
            planes = planes.add(each, alpha=weight)
    return planes


def _median(magnitudes: Tensor) -> Tensor:
    """Of each plane, from an even sample of a large one. It is a `topk`, since ONNX has no median."""
    values = magnitudes.flatten(2)
    values = values[..., :: values.shape[2] // _MEDIAN_VALUES | 1]  # an odd stride, so that it misses JPEG's grid
    return values.topk((values.shape[2] + 1) // 2, largest=False, sorted=False).values.amax(2)[..., None, None]


def _mean(planes: Tensor) -> Tensor:
    return planes.mean((2, 3), keepdim=True)


def _fourth_power(values: Tensor) -> Tensor:
    square = values * values  # faster than a power, in ONNX Runtime above all
    return square.mul_(square)


# Two filters that set exposure as a camera does, with one gain for all channels, so hues are kept.

_USUAL_MEAN = 0.45  # of a photograph
_MIN_RANGE = 0.02  # less than this is not amplified further, so a black frame stays black


def brighten(images: Tensor) -> Tensor:
    """Scale each dark image up to a usual photograph's mean."""
    gain = _USUAL_MEAN / images.mean((1, 2, 3), keepdim=True).clamp(_MIN_RANGE, _USUAL_MEAN)
    return (images * gain).clamp(0, 1)


def stretch_levels(images: Tensor) -> Tensor:
    """Take each image's darkest and brightest hundredth to black and white."""
    low, high = (each.view(-1, 1, 1, 1) for each in extremes(images.flatten(1), most=2**11))
    return ((images - low) / (high - low).clamp(min=_MIN_RANGE)).clamp(0, 1)


def extremes(values: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The 1st and 99th percentile of each row, from about `most` of its values."""
    stride = values.shape[1] // most
    values = values[:, :: 6 * (stride // 6) + 1]  # no multiple of 2 or 3, so that it seldom divides the width
    count = values.shape[1] // 100 + 1
    return values.topk(count, largest=False).values[:, -1], values.topk(count).values[:, -1]


# Each fault is found, then undone. What was found is given as one row, or as a row for each image.

_LEVELS = 32  # of a pixel's value; pure black and pure white each have their own
_MIN_IMPULSES = 0.75  # a level is filled if this fraction of its pixels is unrelated to their neighbours
_MIN_IMPULSES_IF_CLIPPED = 0.25  # at black and white, where a clipped sky or shadow has many sound pixels too
_SEARCHED_SIDE, _SEARCHED_VALUES = 128, 2**16  # the middles of a few images are enough to find impulse noise
_WIENER_BINS, _WIENER_FLOOR = 64, 0.002  # a coefficient under the floor is left alone: the estimate may be wrong there
_MIN_PEAK_RATIO = 8  # times the median power at a frequency; a photograph's own coefficients seldom reach it


def find_impulses(images: Tensor) -> Tensor:
    """For each level, the fraction of its pixels that are impulse noise; and last, a sound pixel's usual residual.

    Expectation maximisation of a mixture: a sound pixel is near its neighbours, and an impulse is independent of them.
    """
    top, left = (max(side - _SEARCHED_SIDE, 0) // 2 for side in images.shape[2:])
    images = images[..., top : top + _SEARCHED_SIDE, left : left + _SEARCHED_SIDE]
    images = images[: max(_SEARCHED_VALUES // images[0].numel(), 2)]
    levels, is_impulse = _levels(images), torch.zeros_like(images)
    members = images.new_zeros(levels.numel(), _LEVELS).scatter_(1, levels.reshape(-1, 1), 1)
    counts, fractions = members.sum(0) + 1, images.new_full((_LEVELS,), 0.2)
    for _ in range(8):
        residuals, is_sound = images - _from_neighbours(images, is_impulse), 1 - is_impulse
        scale = (residuals.abs() * is_sound).sum() / is_sound.sum().clamp(min=1) + 1e-3
        is_impulse = _posterior(residuals, fractions[levels], scale)
        fractions = is_impulse.flatten() @ members / counts
    least = F.pad(torch.full_like(fractions[2:], _MIN_IMPULSES), (1, 1), value=_MIN_IMPULSES_IF_CLIPPED)
    return torch.cat([fractions * (fractions > least), scale[None]])


def fill_impulses(images: Tensor, found: Tensor) -> Tensor:
    prior = found.expand(images.shape[0], -1).gather(1, _levels(images).flatten(1)).view_as(images)
    is_impulse = _posterior(images - _from_neighbours(images, prior), prior, found[..., -1, None, None, None])
    return images + is_impulse * (_from_neighbours(images, is_impulse) - images)


def _levels(images: Tensor) -> Tensor:
    return ((255 * images - 0.5) * ((_LEVELS - 2) / 254) + 1).long().clamp(0, _LEVELS - 1)


def _posterior(residuals: Tensor, prior: Tensor, scale: Tensor) -> Tensor:
    """That a pixel is an impulse, whose residual is uniform. A sound one's is Student's t, whose tails hold edges."""
    spread = 2 + (residuals / scale).square()
    return prior / (prior + (1 - prior) / (scale * spread * spread.sqrt()) + 1e-9)


def _from_neighbours(images: Tensor, is_impulse: Tensor) -> Tensor:
    """The mean of the eight neighbours that are sound. Those beside a pixel count three times those at a corner."""

    def around(values: Tensor) -> Tensor:
        padded = F.pad(values, (1, 1, 1, 1), mode="reflect")
        rows = (padded[..., :-2] + padded[..., 2:]).add_(padded[..., 1:-1], alpha=3)
        return (rows[:, :, :-2] + rows[:, :, 2:]).add_(rows[:, :, 1:-1], alpha=3).sub_(values, alpha=9)

    weights = 1.001 - is_impulse
    return around(weights * images) / around(weights)


def find_pattern(images: Tensor) -> Tensor:
    """The noise in the mean image (1, C, H, W), if there is twice what averaging would leave; or else zeros."""
    mean = images.mean(0, keepdim=True)
    if noise_level(mean).mean() < 2 * noise_level(images[:8]).mean() / len(images) ** 0.5:
        return torch.zeros_like(mean)
    return mean - denoise(mean)


def remove_pattern(images: Tensor, pattern: Tensor) -> Tensor:
    """Take away as much of it as each image has, so that one without it is left alone."""
    amount = (images * pattern).sum((1, 2, 3), keepdim=True) / (pattern.square().sum((1, 2, 3), keepdim=True) + 1e-12)
    return images - amount.clamp(0, 1) * pattern


def find_peaks(images: Tensor) -> Tensor:
    """Wiener's gain for each DCT coefficient (C, H, W), if power far beyond that of its ring is interference."""
    power, (height, width) = dct(images).square().mean(0), images.shape[2:]
    rings = (dct_frequencies(height, width, images.device)[2] * min(height, width)).round().long()
    by_ring = power.flatten(1)[:, rings.flatten().argsort()].split(rings.flatten().bincount().tolist(), dim=1)
    usual = torch.stack([ring.median(1).values if ring.numel() else ring.sum(1) for ring in by_ring], dim=1)[:, rings]
    return ((_MIN_PEAK_RATIO * usual + 1e-12) / (power + 1e-12)).clamp(max=1)


def wiener_gains(clean: Tensor, faulty: Tensor) -> Tensor:
    """The gain for each DCT coefficient (C, H, W) that best turns the `faulty` images back into the `clean` ones."""
    wanted, found = dct(clean), dct(faulty)
    reach = min(clean.shape[2:]) // _WIENER_BINS  # neighbours are pooled, since a few large images are few samples
    shared, power = (
        F.avg_pool2d((each * found).mean(0), 2 * reach + 1, 1, reach, count_include_pad=False) + _WIENER_FLOOR**2
        for each in (wanted, found)
    )
    return shared / power


def scale_spectrum(images: Tensor, gains: Tensor) -> Tensor:
    return inverse_dct(dct(images) * gains)
