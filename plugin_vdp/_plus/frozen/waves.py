"""The DCT of images of one shape, by matrices at any size: ONNX has no fast Fourier transform for most sizes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from plugin_vdp._plus.frozen.tables import Tables
from plugin_vdp._plus.prompt.spectrum import dct_matrix, mix_channels

_MIN_SPLIT = 64  # a shorter side gains nothing


class _Side(Tables):
    """The DCT down the columns, in two small steps as in Cooley and Tukey's FFT: between blocks, then within them.

    cos(a + b) = cos a cos b - sin a sin b, where a is a wave's angle at the start of a block and b that within it.
    With B blocks, the waves numbered j or -j modulo 2B are a class: they share cos a, and sin a but for its sign.
    """

    # (2B, B): for each class, cos a and sin a. The first has the waves 0 and B modulo 2B, with no sines
    between: Tensor
    within: Tensor  # (B, waves in a class, twice the pixels in a block); or the whole matrix, for one block

    def __init__(self, size: int, device: torch.device) -> None:
        blocks = max(n for n in range(1, math.isqrt(size) + 1) if size % n == 0)
        blocks = blocks if size >= _MIN_SPLIT and blocks > 2 else 1  # two steps would cost more than one
        waves = torch.arange(size, dtype=torch.float64, device="cpu")
        starts = math.pi / blocks * waves[:blocks, None] * waves[:blocks]
        between = torch.stack([starts.cos(), starts.sin()], dim=1)
        between[0, 1] = (math.pi * waves[:blocks]).cos()

        angles, turn = math.pi / size * waves[:, None] * (waves[: size // blocks] + 0.5), waves[:, None] % (2 * blocks)
        within = angles.cos()
        if blocks > 1:
            second = torch.where(turn == blocks, within, (turn - blocks).sign() * (turn != 0) * angles.sin())
            within = torch.cat([within * (turn != blocks), second], dim=1)
        order = (turn.minimum(2 * blocks - turn) % blocks)[:, 0].argsort(stable=True)
        within = (within * ((1 + waves.clamp(max=1)) / size).sqrt()[:, None])[order].unflatten(0, (blocks, -1))
        super().__init__(between=between.flatten(0, 1).float().to(device), within=within.float().to(device))
        self.blocks, self.order = blocks, order.tolist()

    def forward(self, planes: Tensor) -> Tensor:
        if self.blocks == 1:
            return self.within[0] @ planes
        sums = self.between @ planes.reshape(-1, self.blocks, self.within.shape[1] * planes.shape[3])
        return (self.within @ sums.view(-1, self.blocks, self.within.shape[2], planes.shape[3])).view_as(planes)

    def inverse(self, waves: Tensor) -> Tensor:
        if self.blocks == 1:
            return self.within[0].T @ waves
        sums = self.within.transpose(1, 2) @ waves.reshape(-1, *self.within.shape[:2], waves.shape[3])
        return (self.between.T @ sums.view(-1, 2 * self.blocks, self.within.shape[1] * waves.shape[3])).view_as(waves)


class Waves(Tables):
    """It keeps the waves in an order of its own. `arranged` puts a table of them in that order."""

    colour: Tensor

    def __init__(self, shape: Sequence[int], device: torch.device) -> None:
        super().__init__(colour=dct_matrix(shape[0], device))
        self.down, self.across = _Side(shape[1], device), _Side(shape[2], device)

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
