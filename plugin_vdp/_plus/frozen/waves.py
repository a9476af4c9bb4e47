"""The DCT of images of one shape, by matrices at any size: ONNX has no fast Fourier transform for most sizes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from plugin_vdp._plus.frozen.tables import Tables
from plugin_vdp._plus.prompt.spectrum import dct_matrix, mix_channels, side_matrices

_MIN_FOLDED = 64  # a shorter side gains nothing


class _Side(Tables):
    """Down the columns. Even waves are symmetric and odd ones the opposite, so folding the side halves the work."""

    matrix: Tensor

    def __init__(self, matrix: Tensor) -> None:
        size = len(matrix)
        half, order = size // 2, torch.arange(size, device=matrix.device)
        folds = size >= _MIN_FOLDED and size % 2 == 0
        super().__init__(matrix=torch.stack([matrix[0::2, :half], matrix[1::2, :half]]) if folds else matrix)
        self.folds, self.order = folds, (order.view(half, 2).T.flatten() if folds else order).tolist()

    def forward(self, planes: Tensor) -> Tensor:
        if not self.folds:
            return self.matrix @ planes
        top, bottom = planes.chunk(2, dim=2)
        bottom = bottom.flip(2)
        return torch.cat([self.matrix[0] @ (top + bottom), self.matrix[1] @ (top - bottom)], dim=2)

    def inverse(self, waves: Tensor) -> Tensor:
        if not self.folds:
            return self.matrix.T @ waves
        even, odd = waves.chunk(2, dim=2)
        even, odd = self.matrix[0].T @ even, self.matrix[1].T @ odd
        return torch.cat([even + odd, (even - odd).flip(2)], dim=2)


class Waves(Tables):
    """It keeps the waves in an order of its own. `arranged` puts a table of them in that order."""

    colour: Tensor

    def __init__(self, shape: Sequence[int], device: torch.device) -> None:
        super().__init__(colour=dct_matrix(shape[0], device))
        self.down, self.across = map(_Side, side_matrices(shape[1], shape[2], device))

    def arranged(self, table: Tensor) -> Tensor:
        """Its last two dimensions are those of `dct`."""
        down, across = (torch.tensor(side.order, device=table.device) for side in (self.down, self.across))
        return table.index_select(-2, down).index_select(-1, across).mT

    def forward(self, images: Tensor) -> Tensor:
        return self.across(self.down(mix_channels(self.colour, images)).transpose(2, 3))

    def scaled(self, images: Tensor, gains: Tensor) -> Tensor:
        """With each wave multiplied by its gain."""
        planes = self.down.inverse(self.across.inverse(self(images) * gains).transpose(2, 3))
        return mix_channels(self.colour.T, planes)
