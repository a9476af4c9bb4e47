"""The prompt: repairs that are found from the images, then a few dozen learned numbers for spectrum and tone."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from plugin_vdp._plus.denoise import denoise
from plugin_vdp._plus.repair import damp_peaks, fill_lost, remove_pattern
from plugin_vdp._plus.spectrum import BANDS, band_means, bands, dct, frequencies, interpolation_weights, inverse_dct

_CHUNK = 2**21  # values at once: larger blocks come fresh from the system each time, which is slow
_GRID = 4  # knots along each axis of the spectrum, for what depends on direction
_CONTRAST, _FALLOFF = 0.22, 2.6  # of a usual photograph: its deviation, and the power of 1 / frequency in its spectrum


def split(theta: Tensor) -> dict[str, Tensor]:
    """The learned numbers by name, as views. With all at zero, they change nothing."""
    sizes = _sizes(0)
    sizes = _sizes((len(theta) - sum(sizes.values())) // 2)
    return dict(zip(sizes, theta.split(list(sizes.values())), strict=True))


def _sizes(channels: int) -> dict[str, int]:
    spectrum = {"contrast": 1, "bands": BANDS, "saturation": 1, "colour bands": BANDS, "grid": _GRID**2}
    return spectrum | {"gain": channels, "offset": channels, "curve": 3, "frame": 1}


FAMILIES = {
    "spectrum": ("contrast", "bands", "saturation", "colour bands", "grid"),
    "tone": ("gain", "offset", "curve"),
    "frame": ("frame",),
}


@dataclass(frozen=True)
class Prompt:
    """An empty tensor is a repair that is not made."""

    lost: Tensor
    pattern: Tensor
    peaks: Tensor
    denoise: bool
    theta: Tensor
    mean: Tensor  # of each channel in the domain: what the gains turn about

    @classmethod
    def blank(cls, images: Tensor) -> "Prompt":
        none, theta = images.new_empty(0), images.new_zeros(sum(_sizes(images.shape[1]).values()))
        return cls(none, none, none, False, theta, images.mean((0, 2, 3), keepdim=True))

    @property
    def changes_images(self) -> bool:
        return bool(len(self.lost) or len(self.pattern) or len(self.peaks) or self.denoise or self.theta.any())

    def __call__(self, images: Tensor) -> Tensor:
        if not self.changes_images:
            return images
        parts = map(self.repair, images.split(max(_CHUNK // images[0].numel(), 1)))
        return torch.cat([self.adjust(part, self.theta) if self.theta.any() else part for part in parts])

    def repair(self, images: Tensor) -> Tensor:
        images = fill_lost(images, self.lost) if len(self.lost) else images
        images = remove_pattern(images, self.pattern) if len(self.pattern) else images
        images = damp_peaks(images, self.peaks) if len(self.peaks) else images
        return denoise(images) if self.denoise else images

    def adjust(self, images: Tensor, theta: Tensor) -> Tensor:
        t = split(theta)
        images = inverse_dct(dct(images - self.mean) * log_gains(images, t).exp())
        images = images * (t["gain"].view(-1, 1, 1) / 2).exp() + (self.mean + t["offset"].view(-1, 1, 1) / 5)

        # The curve is a sum of sines, so black and white stay where they are.
        angle = math.pi * images.clamp(0, 1)
        images = sum((weight / (5 * k) * (k * angle).sin() for k, weight in enumerate(t["curve"], start=1)), images)

        down, across = (1 + 2 * t["frame"] * _edge(size, images.device) for size in images.shape[2:])
        return images.clamp(0, 1) * (down[:, None] * across)

    def summary(self, images: Tensor) -> list[str]:
        """What it does to images of this shape, in a few words each."""
        repairs = {"fills lost pixels": self.lost, "removes a pattern": self.pattern, "damps peaks": self.peaks}
        phrases = [words for words, found in repairs.items() if len(found)] + ["denoises"] * self.denoise
        if self.theta.any():
            t = split(self.theta)
            gains = band_means(log_gains(images, t)[0] + t["gain"].mean() / 2, bands(images)).exp()
            phrases.append(f"coarse x{gains[1]:.1f}, fine x{gains[-2]:.1f}")
            middle = self.adjust(self.mean.expand(1, -1, 3, 3), self.theta)[..., 1, 1]
            phrases.append(f"brightness {255 * (middle.mean() - self.mean.mean()):+.0f}/255")
            phrases.append(f"border x{1 + 2 * t['frame'][0]:.1f}")
        return phrases


def _edge(size: int, device: torch.device) -> Tensor:
    """1 on the border, and falling to 0 over a thirty-second of the side."""
    index = torch.arange(size, device=device)
    return (1 - torch.minimum(index, size - 1 - index) * 32 / size).clamp(min=0)


def log_gains(images: Tensor, t: dict[str, Tensor]) -> Tensor:
    """Of each wave: (C, H, W)."""
    weights, (down, across, radius) = bands(images), frequencies(images)
    directed = (
        interpolation_weights(down[:, 0], _GRID) @ t["grid"].view(_GRID, _GRID) @ interpolation_weights(across, _GRID).T
    )
    brightness = weights @ (t["contrast"] + t["bands"]) + 2 * radius.clamp(max=1) * directed
    colour = brightness + t["saturation"] + weights @ t["colour bands"]
    return torch.stack([brightness, *[colour] * (images.shape[1] - 1)])


def stretching(images: Tensor, like: Tensor) -> Tensor:
    """The `theta` that takes each channel's darkest and brightest hundredth to black and white."""
    values = images.transpose(0, 1).flatten(1)
    low, high = values[:, :: values.shape[1] // 2**14 | 1].quantile(values.new_tensor([0.01, 0.99]), dim=1)
    theta, mean, gain = torch.zeros_like(like), values.mean(1), 1 / (high - low).clamp(min=0.02)
    split(theta)["gain"].copy_(2 * gain.log())
    split(theta)["offset"].copy_(5 * ((mean - low) * gain - mean))
    return theta


def whitening(images: Tensor, like: Tensor) -> Tensor:
    """The `theta` that gives images the spectrum of a usual photograph, within a factor e^2 of its overall gain."""
    radius = frequencies(images)[2]
    usual = ((radius * max(radius.shape)).square() + 1) ** (-_FALLOFF / 2)
    usual *= radius.numel() * _CONTRAST**2 / (usual.sum() - 1 + 1e-12)
    gains = -(band_means(dct(images).square().mean(1) / usual, bands(images)) + 1e-4).log().mean(0) / 2
    theta, overall = torch.zeros_like(like), gains[:4].mean()
    split(theta)["contrast"].copy_(overall)
    split(theta)["bands"].copy_((gains - overall).clamp(-2, 2))
    return theta
