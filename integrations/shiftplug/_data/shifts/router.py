"""The domains as a module that learns no more, takes each image on its own, and leaves alone what it has not met.

A mild corruption's Gaussian holds most clean images too. So each domain also has a plane that keeps them out: Fisher's
discriminant between the domain and the mean of clean images.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shiftplug._data.shifts.gaussian import Gaussian
from shiftplug._data.shifts.mixture import CLEAN, NO_DOMAIN, Mixture
from shiftplug._data.shifts.statistics import usual_means, usual_std

_QUANTILE, _SLACK = 0.97, 1.5  # a domain reaches to this multiple of that quantile of its own images' distances
_MIN_REACH = 1.2  # for a domain of so few images that they all lie at its mean
_CLEAN_STD = 0.5  # usual standard deviations, by which one camera's clean images differ from the usual ones
_MIN_MARGIN = 2.1  # standard deviations from a domain's mean to its plane, which leaves it 98% of its images
_MARGIN_FRACTION = 1 / 3  # of the way to the clean images, if that is further


class Router(nn.Module):
    """From rows of `image_statistics` to each image's domain, or to -1."""

    numbers: Tensor
    unit: Tensor
    mean: Tensor
    whitening: Tensor
    reach: Tensor
    planes: Tensor  # (domains, features, kinds of clean image). An image is beyond one if its product is over 1

    def __init__(self, mixture: Mixture) -> None:
        super().__init__()
        numbers, gaussians = mixture.stacked()
        unit = usual_std(gaussians.mean.shape[2], numbers.device)
        clean = torch.cat([usual_means(len(unit)) / unit, gaussians.mean[numbers == CLEAN, 0]])
        reach = [_reach(each, mixture.statistics[mixture.rows_of(n)]) for n, each in mixture.gaussians.items()]
        planes = _planes(gaussians, clean) * (numbers != CLEAN).view(-1, 1, 1)
        tables = {"numbers": numbers, "unit": unit, "reach": unit.new_tensor(reach)[:, None], "planes": planes}
        for name, table in (tables | gaussians._asdict()).items():
            self.register_buffer(name, table.clone(memory_format=torch.contiguous_format))

    def forward(self, statistics: Tensor) -> Tensor:
        gaussians, rows = Gaussian(self.mean, self.whitening), statistics / self.unit
        distances = gaussians.distance(rows)
        inside = (distances < self.reach) & (((rows - self.mean) @ self.planes).amax(2) < 1)
        likeliest = gaussians.log_likelihood(distances).argmax(0, keepdim=True)
        return torch.where(inside, self.numbers[:, None], NO_DOMAIN).gather(0, likeliest)[0]


def _reach(gaussian: Gaussian, rows: Tensor) -> float:
    """New images lie further out than those that the Gaussian was fitted to, the more so if those are few."""
    count, features = rows.shape
    return max(
        _SLACK * float(gaussian.distance(rows).quantile(_QUANTILE)) * (1 + features / max(count, features)), _MIN_REACH
    )


def _planes(gaussians: Gaussian, clean: Tensor) -> Tensor:
    ways = (clean - gaussians.mean).mT
    covariances = torch.linalg.inv(gaussians.whitening @ gaussians.whitening.mT)
    widened = covariances + _CLEAN_STD**2 * torch.eye(clean.shape[1], device="cpu")
    normals = F.normalize(torch.linalg.solve(widened, ways), dim=1)
    stds = (normals * (covariances @ normals)).sum(1, keepdim=True).sqrt()
    margins = (_MIN_MARGIN * stds).maximum(_MARGIN_FRACTION * (normals * ways).sum(1, keepdim=True))
    return normals / margins.clamp(min=1e-6)
