"""The resampling that an accelerator differentiates."""

import pytest
import torch
import torch.nn.functional as F

from shiftplug._data.transforms import sample_by_indexing


@pytest.mark.parametrize("padding", ["zeros", "border"])
@pytest.mark.parametrize("shape", [(3, 2, 5, 9), (1, 1, 1, 1)])
def test_indexing_gives_the_values_and_the_gradient_of_grid_sample(padding, shape):
    generator = torch.Generator().manual_seed(0)
    images = torch.rand(shape, generator=generator, dtype=torch.float64).requires_grad_()
    grid = 1.2 * torch.randn(len(images), 6, 7, 2, generator=generator, dtype=torch.float64)
    both = sample_by_indexing(images, grid, padding), F.grid_sample(images, grid, "bilinear", padding, False)
    torch.testing.assert_close(*both)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), images) for each in both))
