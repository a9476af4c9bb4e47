"""Steps that keep an image looking like a photograph."""

import math

import torch
from torch import Tensor

_MOMENTUM = 0.8
_FULL_STEP_SIDE = 64  # a larger image has more pixels to work with, so each need change less
_LONGEST_PERIOD = 32  # in pixels; coarser patterns are favoured no further


class NaturalSGD(torch.optim.Optimizer):
    """SGD with momentum, whose steps have the spectrum, the colours and the contrast of real images.

    A backbone's raw gradient is fine, coloured texture, which moves that backbone's features and no other's. Filtering
    the gradient equals learning the image as a sum of levels of rising resolution, in decorrelated colours.

    Args:
        images: (classes, ipc, C, H, W).
        free: Which of their pixels may change, (classes, ipc, 1, H, W).
        colours: The covariance of a real pixel's channels, (C, C).
        contrast: For each class, the deviation of the pixels within a real image.
        bounds: Black and white in each channel, (2, C, 1, 1). No pixel leaves them.
    """

    def __init__(self, images: Tensor, free: Tensor, colours: Tensor, contrast: Tensor, bounds: Tensor) -> None:
        super().__init__([images], {"lr": 0.0})
        self.images, self.free, self.colours, self.bounds = images, free, colours, bounds
        side = math.sqrt(images.shape[-2] * images.shape[-1])
        self.step_scale = contrast.view(-1, 1, 1, 1, 1) * min(1, math.sqrt(_FULL_STEP_SIDE / side))
        self.spectrum = natural_spectrum(*images.shape[-2:]).to(images.device)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        images = self.images
        assert images.grad is not None
        smooth = torch.fft.irfft2(torch.fft.rfft2(self.free * images.grad) * self.spectrum, images.shape[-2:])
        direction = self.free * _unit_rms(torch.einsum("dc,kichw->kidhw", self.colours, smooth))
        momentum = self.state[images].setdefault("momentum", torch.zeros_like(images))
        momentum.lerp_(direction, 1 - _MOMENTUM)
        noise = math.sqrt((1 - _MOMENTUM) / (1 + _MOMENTUM))  # what is left of unrelated directions
        images.sub_(self.param_groups[0]["lr"] / noise * self.step_scale * momentum).clamp_(*self.bounds)


def natural_spectrum(height: int, width: int) -> Tensor:
    """The power of photographs, which falls with the square of the frequency. It is laid out as by `rfft2`."""
    frequency = torch.hypot(torch.fft.fftfreq(height)[:, None], torch.fft.rfftfreq(width))
    return (frequency * _LONGEST_PERIOD).clamp(min=1) ** -2


def _unit_rms(images: Tensor) -> Tensor:
    """An image of zeros stays so."""
    peak = images.abs().amax((-3, -2, -1), keepdim=True).clamp(min=1e-30)  # the squares of small gradients underflow
    images = images / peak
    return images / images.square().mean((-3, -2, -1), keepdim=True).sqrt().clamp(min=1e-30)
