"""What the synthetic images start as."""

import torch
from torch import Tensor

from plugin_dc._pretrained.real_images import RealImages
from shiftplug.toolkit import central_rows


def first_images(real: RealImages, ipc: int, seed: int) -> Tensor:
    """Each class's central images, (classes, ipc, C, H, W) on the [0, 1] scale."""
    images = []
    for places in torch.arange(len(real.rows)).split(real.labels.bincount().tolist()):
        central = central_rows([features[places] for features in real.features], ipc, seed=seed)
        images.append(real.data.mixed(real.rows[places[central]])[0])
    return torch.stack(images)
