"""Whitening, which gives every spatial frequency and colour about the same variance."""

import functools
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from shiftplug._core.errors import ShiftplugError

_RIDGE = 0.1  # of the mean variance. It keeps the finest detail, which is mostly noise, from being amplified fully.
_MEAN_GAIN = 0.25  # of the largest gain. Instance norm sees the mean colour only against the padding.


@functools.cache
@torch.inference_mode(False)
def cosines(side: int) -> Tensor:
    """The orthonormal discrete cosine transform, as a matrix (frequencies, pixels)."""
    steps = torch.arange(side, dtype=torch.float64, device="cpu")
    basis = (steps[:, None] * (steps + 0.5) * torch.pi / side).cos()
    return (basis / basis.norm(dim=1, keepdim=True)).float()


def _to_frequencies(images: Tensor, colours: Tensor) -> Tensor:
    down, across = (cosines(side).to(images) for side in images.shape[2:])
    return down @ (colours.to(images).T @ images.flatten(2)).view(images.shape) @ across.T


def _from_frequencies(frequencies: Tensor, colours: Tensor) -> Tensor:
    down, across = (cosines(side).to(frequencies) for side in frequencies.shape[2:])
    return (colours.to(frequencies) @ (down.T @ frequencies @ across).flatten(2)).view(frequencies.shape)


@dataclass(frozen=True, eq=False)
class Whitening:
    """ZCA whitening of normalised images, with cosines in place of the data's own eigenvectors.

    The two are close for photographs. This one is as small as one image, where a ZCA matrix is as large as thousands.

    Args:
        colours: An orthogonal matrix (C, C), whose columns are the principal colours.
        gains: The factor (C, H, W) for each such colour and each frequency of the cosine transform. Zero removes it.

    Example:
        >>> whitening = Whitening.fit(images - 0.5)
        >>> whitening.invert(whitening(images)).allclose(images, atol=1e-4)
        True
    """

    colours: Tensor
    gains: Tensor

    def __post_init__(self) -> None:
        parts = self.colours, self.gains
        floats = all(isinstance(each, Tensor) and each.is_floating_point() and each.isfinite().all() for each in parts)
        if not (floats and self.gains.ndim == 3 and self.colours.shape == (len(self.gains),) * 2):
            raise ShiftplugError("a whitening needs finite float colours (C, C) and gains (C, H, W)")

    @classmethod
    def fit(cls, images: Tensor, *, half_size: bool = False, keep_mean: bool = False) -> Self:
        """The whitening that gives `images` (N, C, H, W) a mean square of 1.

        With `half_size`, it also removes the detail that an image of half the side cannot hold. With
        `keep_mean`, an image's mean colour stays strong enough for a network with instance norm to notice.
        """
        images = images.cpu()
        pixels = images.transpose(0, 1).flatten(1).double()
        colours = torch.linalg.eigh(pixels @ pixels.T).eigenvectors.float().contiguous()
        variances = _to_frequencies(images, colours).square().mean(0) + 1e-12  # all the images may be blank
        gains = (variances + _RIDGE * variances.mean()).rsqrt()
        if keep_mean:
            gains[:, 0, 0] = gains[:, 0, 0].clamp(min=_MEAN_GAIN * gains.max())
        if half_size:
            gains[:, images.shape[2] // 2 :] = gains[:, :, images.shape[3] // 2 :] = 0
        return cls(colours, gains / (variances * gains.square()).mean().sqrt())

    def __call__(self, images: Tensor) -> Tensor:
        """Whiten normalised `images` (N, C, H, W), on any device. It is linear and differentiable."""
        return _from_frequencies(_to_frequencies(images, self.colours) * self.gains.to(images), self.colours)

    def invert(self, images: Tensor) -> Tensor:
        """From whitened `images` back to normalised ones, without the frequencies that were removed."""
        return Whitening(self.colours, self.gains.reciprocal().where(self.gains != 0, 0))(images)
