"""Denoising by shrinkage in a sliding DCT (Yu and Sapiro, 2011), at a noise level that each image itself gives."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from plugin_vdp._plus.prompt.spectrum import dct_matrix, mix_channels

PATCH = 4
THRESHOLD = 2.7  # in deviations of the noise: a coefficient of this size is halved
HALVE_FROM = 64  # a side this long is also denoised at half its size, where noise outlasts the patches
MEDIAN_DEVIATIONS = 0.6745  # the median size of Gaussian noise
_CHUNK = 2**17  # values at once, so that their 16 coefficients each stay in a CPU's cache
_IN_STRIPS_FROM = 2**18  # values in one image


def denoise(images: Tensor) -> Tensor:
    size = max(_CHUNK // images[0].numel(), 1) if images.is_cpu else len(images)
    return torch.cat([_at_all_scales(chunk) for chunk in images.split(size)])


def noise_level(images: Tensor) -> Tensor:
    """The deviation of white noise in each channel, from the median of its finest wave (Donoho and Johnstone, 1994)."""
    finest = dct_matrix(PATCH, images.device)[-1].tolist()
    return torch.cat([_deviation(_one_wave(image, finest)[None]) for image in images])


def _deviation(finest: Tensor) -> Tensor:
    return finest.abs().flatten(2).median(2).values[..., None, None] / MEDIAN_DEVIATIONS


def _at_all_scales(images: Tensor) -> Tensor:
    fine = _shrink(images)
    if min(images.shape[2:]) < HALVE_FROM:
        return fine
    coarse = _at_all_scales(F.avg_pool2d(images, 2))
    return fine.add_(F.interpolate(coarse - F.avg_pool2d(fine, 2), images.shape[2:], mode="bilinear"))


@lru_cache(maxsize=2)
def _filters(device: torch.device) -> Tensor:
    waves = dct_matrix(PATCH, device)
    return torch.kron(waves, waves).view(-1, 1, PATCH, PATCH)


def _shrink(images: Tensor) -> Tensor:
    colour = dct_matrix(images.shape[1], images.device)
    filters = _filters(images.device).to(memory_format=torch.channels_last)  # the faster layout, by far
    padded = F.pad(mix_channels(colour, images), (PATCH - 1,) * 4, mode="reflect").flatten(0, 1)[:, None]
    if images.is_cpu and images[0].numel() > _IN_STRIPS_FROM:
        averaged = _shrunk_in_strips(padded, filters, images.shape[:2])
    else:
        patches = F.conv2d(padded, filters)
        finest, brightness = (patches[:, wave].unflatten(0, images.shape[:2]).contiguous() for wave in (-1, 0))
        inside = finest[..., PATCH - 1 : 1 - PATCH, PATCH - 1 : 1 - PATCH]
        averaged = _shrunk(patches, thresholds(_deviation(inside), brightness[:, :1], finest.abs()))
    return mix_channels(colour.T, averaged.reshape(images.shape))


def _shrunk_in_strips(padded: Tensor, filters: Tensor, counts: torch.Size) -> Tensor:
    """The same result. A whole frame's coefficients would take sixteen times its memory."""
    waves, margin = dct_matrix(PATCH, padded.device).tolist(), PATCH - 1
    noise = _one_wave(padded[:, 0], waves[-1]).abs_().unflatten(0, counts)
    deviation = _deviation(noise[..., margin:-margin, margin:-margin])
    centred, slope = _line(_one_wave(padded[:: counts[1], 0], waves[0])[:, None], noise)
    strips, rows = [], max(_CHUNK // padded[:, :, 0].numel(), 4 * PATCH)
    for top in range(0, padded.shape[2] - 2 * margin, rows):
        threshold = _on_line(deviation, centred[:, :, top : top + rows + margin], slope)
        strips.append(_shrunk(F.conv2d(padded[:, :, top : top + rows + 2 * margin], filters), threshold))
    return torch.cat(strips, dim=1)


def _one_wave(planes: Tensor, wave: list[float]) -> Tensor:
    """Each patch's coefficient for `wave` both down and across. A convolution is slow and large with one filter."""
    for dim in (1, 2):
        length = planes.shape[dim] - PATCH + 1
        total = planes.narrow(dim, 0, length) * wave[0]
        for offset in range(1, PATCH):
            total.add_(planes.narrow(dim, offset, length), alpha=wave[offset])
        planes = total
    return planes


def _shrunk(patches: Tensor, threshold: Tensor) -> Tensor:
    """Each pixel, as the mean of the shrunk patches that hold it."""
    size = patches.square().square_()
    kept = size.div_(size + (threshold.square().square().flatten(0, 1)[:, None] + 1e-20))
    kept[:, 0] = 1
    return F.conv2d(kept.mul_(patches), _filters(patches.device).flip(2, 3) / PATCH**2, groups=PATCH**2).sum(1)


def thresholds(deviation: Tensor, brightness: Tensor, noise: Tensor) -> Tensor:
    """For each patch, from the `deviation` of its channel's noise."""
    return _on_line(deviation, *_line(brightness, noise))


def _line(brightness: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Each patch's noise over its image's, as a line in its centred brightness: shot noise and speckle grow with it."""
    centred = brightness - brightness.mean((2, 3), keepdim=True)
    spread = centred.square().mean((2, 3), keepdim=True) * noise.mean((2, 3), keepdim=True)
    return centred, (centred * noise).mean((2, 3), keepdim=True) / (spread + 1e-12)


def _on_line(deviation: Tensor, centred: Tensor, slope: Tensor) -> Tensor:
    return THRESHOLD * deviation * (1 + slope * centred).clamp(0.2, 3.0)
