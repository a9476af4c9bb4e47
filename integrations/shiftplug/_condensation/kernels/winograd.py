"""A 3 x 3 convolution with a quarter of the multiplications: Winograd's F(4 x 4, 3 x 3) (Lavin and Gray, 2016).

    output tile = A [(G kernel) * (B input tile)]

All three maps are linear, so each is a matrix product here, and its transpose carries the gradient back. Feature maps
are (H, W, N, C), with sides that are multiples of 4.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_POINTS = (0, 0.5**0.5, -(0.5**0.5), 2**0.5, -(2**0.5))  # and infinity. Near 1 in size, which keeps rounding low.


def _powers(count: int) -> Tensor:
    """Evaluates a polynomial of `count` coefficients at the six points."""
    finite = torch.tensor(_POINTS, dtype=torch.float64)[:, None] ** torch.arange(count)
    return torch.cat([finite, F.one_hot(torch.tensor([count - 1]), count)])


def _along(side: int) -> Tensor:
    """B for all the tiles along a side, with the zero padding: (6 * side / 4, side)."""
    matrix = torch.zeros(6, side // 4, side + 2, dtype=torch.float64)
    for tile in range(side // 4):
        matrix[:, tile, 4 * tile : 4 * tile + 6] = _powers(6).inverse().T
    return matrix[..., 1:-1].flatten(0, 1)


class Winograd(NamedTuple):
    """The three maps, for feature maps of one size."""

    kernel: Tensor  # G
    rows: Tensor  # B, down the height
    columns: Tensor  # B, across the width
    output: Tensor  # A

    @classmethod
    def of(cls, height: int, width: int, dtype: torch.dtype) -> "Winograd":
        # A tile's 16 pixels come out sorted by their place in a 2 x 2 pool, so that pooling is a sum of four slabs.
        output = torch.kron(_powers(4), _powers(4)).T.reshape(2, 2, 2, 2, 36).permute(1, 3, 0, 2, 4).reshape(16, 36)
        matrices = torch.kron(_powers(3), _powers(3)), _along(height), _along(width), output
        return cls(*(matrix.to(dtype).contiguous() for matrix in matrices))

    def spread_kernel(self, weight: Tensor) -> Tensor:
        """(out, in, 3, 3) to (36, out, in)."""
        return (self.kernel @ weight.reshape(-1, 9).T.contiguous()).view(36, *weight.shape[:2])

    def gather_kernel(self, gradient: Tensor) -> Tensor:
        """The transpose of `spread_kernel`."""
        return (self.kernel.T @ gradient.flatten(1)).T.reshape(*gradient.shape[1:], 3, 3).contiguous()

    def spread(self, x: Tensor) -> Tensor:
        """(H, W, N, C) to (36, tiles * N, C)."""
        height, width, _, channels = x.shape
        x = (self.rows @ x.reshape(height, -1)).view(len(self.rows), width, -1)
        x = torch.bmm(self.columns.expand(len(x), -1, -1), x)
        return x.view(6, height // 4, 6, -1).transpose(1, 2).reshape(36, -1, channels)

    def gather(self, gradient: Tensor) -> Tensor:
        """The transpose of `spread`."""
        height, width, channels = self.rows.shape[1], self.columns.shape[1], gradient.shape[2]
        x = gradient.view(6, 6, height // 4, -1).transpose(1, 2).reshape(len(self.rows), len(self.columns), -1)
        x = torch.bmm(self.columns.T.expand(len(x), -1, -1), x)
        return (self.rows.T @ x.flatten(1)).view(height, width, -1, channels)
