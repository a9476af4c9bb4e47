"""The last step of `dc-fast`: setting the contrast and the brightness, which the matched networks hardly see."""

import torch
from torch import Tensor, nn

from plugin_dc._real_data import is_blind_to_scale
from shiftplug import ClassImages
from shiftplug.toolkit import normalize

_SAMPLE = 64  # real images of each class
_MAX_BRIGHTNESS_STD = 0.125  # between classes, in normalised pixels; below it, brightness says little about the class


@torch.no_grad()
def with_real_contrast(synthetic: Tensor, data: ClassImages, network: nn.Module) -> Tensor:
    """Scale each normalised image to the mean RMS of its class's real ones, if `network` cannot tell.

    Instance norm is blind to an image's scale, so nothing resists the smoothing as it fades the images. They then
    train such networks as well as ever, and networks without norm layers hardly at all.

    With one image a class, its brightness alone gives the class away under any augmentation, and an MLP learns little
    else. So where the real classes are about equally bright, the images are made exactly so, within the real range.
    """
    if not is_blind_to_scale(network, data.shape):
        return synthetic
    real = (normalize(data.sample(label, _SAMPLE), data.mean, data.std) for label in range(len(data)))
    rms, brightness, low, high = torch.stack(
        [torch.stack([_rms(each).mean(), each.mean(), each.min(), each.max()]) for each in real], dim=1
    )
    synthetic = synthetic * rms.view(-1, 1, 1, 1, 1) / _rms(synthetic).clamp(min=1e-6)
    if synthetic.shape[1] == 1 and brightness.std() < _MAX_BRIGHTNESS_STD:
        synthetic = synthetic.clamp(low.min(), high.max())
        synthetic = synthetic - synthetic.mean((2, 3, 4), keepdim=True) + brightness.mean()
    return synthetic


def _rms(images: Tensor) -> Tensor:
    return images.square().mean((-3, -2, -1), keepdim=True).sqrt()
