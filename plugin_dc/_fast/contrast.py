"""The last step of `dc-fast`: giving the images the real data's contrast."""

import torch
from torch import Tensor, nn

from shiftplug import ClassImages
from shiftplug.toolkit import normalize

_SAMPLE = 64  # real images of each class


@torch.no_grad()
def with_real_contrast(synthetic: Tensor, data: ClassImages, network: nn.Module) -> Tensor:
    """Scale each normalised image to the mean RMS of its class's real ones, if `network` cannot tell.

    Instance norm is blind to an image's scale, so nothing resists the smoothing as it fades the images. They then
    train such networks as well as ever, and networks without norm layers hardly at all.
    """
    probe = torch.randn(2, *data.shape).to(synthetic)
    network = network.to(synthetic.device).eval()
    logits = network(probe)
    if (network(2 * probe) - logits).norm() > 1e-3 * logits.norm():
        return synthetic
    real = [_rms(normalize(data.sample(label, _SAMPLE), data.mean, data.std)).mean() for label in range(len(data))]
    return synthetic * torch.stack(real).view(-1, 1, 1, 1, 1) / _rms(synthetic).clamp(min=1e-6)


def _rms(images: Tensor) -> Tensor:
    return images.square().mean((-3, -2, -1), keepdim=True).sqrt()
