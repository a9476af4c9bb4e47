"""The domains as a module that learns no more, and takes each image on its own."""

import torch
from torch import Tensor, nn

from shiftplug._data.shifts.gaussian import Gaussian
from shiftplug._data.shifts.mixture import NO_DOMAIN, Mixture
from shiftplug._data.shifts.statistics import usual_std


class Router(nn.Module):
    """From rows of `image_statistics` to each image's domain, or -1."""

    def __init__(self, mixture: Mixture) -> None:
        super().__init__()
        mean, whitening = mixture.stacked()
        self.register_buffer("mean", mean)
        self.register_buffer("whitening", whitening)
        self.register_buffer("unit", usual_std(mean.shape[-1], mean.device).clone())
        self.register_buffer("numbers", mixture.labels.new_tensor([*mixture.gaussians]))

    def forward(self, statistics: Tensor) -> Tensor:
        gaussians = Gaussian(self.mean, self.whitening)
        distances = gaussians.distance(statistics / self.unit)
        best = gaussians.log_likelihood(distances).argmax(0)
        return torch.where(distances.gather(0, best[None])[0] < 2.5, self.numbers[best], NO_DOMAIN)
