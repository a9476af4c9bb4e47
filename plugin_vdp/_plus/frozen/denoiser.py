"""`denoise`, one side of the patches at a time. ONNX Runtime is slow at convolutions with so few channels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from plugin_vdp._plus.frozen.median import median
from plugin_vdp._plus.frozen.tables import Tables, in_turn
from plugin_vdp._plus.prompt.denoise import HALVE_FROM, MEDIAN_DEVIATIONS, PATCH, thresholds
from plugin_vdp._plus.prompt.spectrum import dct_matrix, mix_channels

_MARGIN = PATCH - 1
_MAX_TURN = 2**16  # values


class Denoiser(Tables):
    colour: Tensor
    waves: Tensor
    averaging: Tensor
    averaging_across: Tensor  # for each wave down

    def __init__(self, channels: int, device: torch.device) -> None:
        waves = dct_matrix(PATCH, device)
        averaging = waves.T.flip(0) / PATCH
        across = averaging.repeat(PATCH, 1, 1)
        across[0, :, 0] = 0  # nothing is removed from a patch's mean
        super().__init__(colour=dct_matrix(channels, device), waves=waves, averaging=averaging, averaging_across=across)

    def forward(self, images: Tensor, places: Tensor) -> Tensor:
        return mix_channels(self.colour.T, self._at_all_scales(mix_channels(self.colour, images)))

    def _at_all_scales(self, planes: Tensor) -> Tensor:
        fine = planes - self._noise(planes)
        if min(planes.shape[2:]) < HALVE_FROM:
            return fine
        coarse = self._at_all_scales(F.avg_pool2d(planes, 2))
        return fine + F.interpolate(coarse - F.avg_pool2d(fine, 2), planes.shape[2:], mode="bilinear")

    def _noise(self, planes: Tensor) -> Tensor:
        """What shrinkage takes away.

        A plane is one long row here, so that a shift either way is one block of memory. The patches that then wrap
        around its edge reach only pixels of the margin. A spare row below gives the last of them their values.
        """
        channels, down, across = planes.shape[1:]
        width = across + 2 * _MARGIN
        padded = F.pad(F.pad(planes, (_MARGIN,) * 4, mode="reflect").flatten(2), (0, width + _MARGIN))
        bands = _sliding(self.waves, padded, width)  # (N, C, wave down, places)
        together = PATCH if PATCH * bands.shape[3] <= _MAX_TURN else 1  # bands in a turn
        limits = torch.stack([self._limits(bands, width)] * (PATCH // together), dim=2)
        averaging = self.averaging_across.repeat(bands.shape[0] * channels, 1, 1)
        (removed,) = in_turn(
            self._removed_across,
            bands.view(-1, together, bands.shape[3]),
            limits.view(-1, 1, 1, limits.shape[3]),
            averaging.view(-1, together, PATCH, PATCH),
        )
        noise = _overlapped(self.averaging, removed.reshape(-1, channels, PATCH, removed.shape[2]), width)
        return noise[..., : down * width].unflatten(2, (down, width))[..., :across]

    def _limits(self, bands: Tensor, width: int) -> Tensor:
        """The fourth power of each patch's threshold."""
        finest = _one_wave(self.waves[-1], bands.select(2, _MARGIN)).abs()
        brightness = _one_wave(self.waves[0], bands.select(2, 0)[:, :1])
        finest, brightness = (each.unflatten(2, (-1, width))[:, :, :-1, :-_MARGIN] for each in (finest, brightness))
        deviation = median(finest[..., _MARGIN:-_MARGIN, _MARGIN:-_MARGIN].flatten(2))[..., None] / MEDIAN_DEVIATIONS
        limits = _fourth_power(thresholds(deviation, brightness, finest))
        return F.pad(limits, (0, _MARGIN, 0, 1)).flatten(2) + 1e-20

    def _removed_across(self, bands: Tensor, limits: Tensor, averaging: Tensor) -> tuple[Tensor]:
        patches = _sliding(self.waves, bands, 1)
        return (_overlapped(averaging, patches * (limits / (_fourth_power(patches) + limits)), 1),)


def _shifts(rows: Tensor, step: int) -> list[Tensor]:
    length = rows.shape[-1] - _MARGIN * step
    return [rows.narrow(-1, shift * step, length) for shift in range(PATCH)]


def _sliding(waves: Tensor, rows: Tensor, step: int) -> Tensor:
    """In a new dimension before the last, each wave's coefficient at each place."""
    return waves @ torch.cat(_shifts(rows.unsqueeze(-2), step), dim=-2)


def _overlapped(averaging: Tensor, coefficients: Tensor, step: int) -> Tensor:
    """The inverse of `_sliding`: the mean of the patches that hold each pixel."""
    pixels, places = (averaging @ coefficients).flatten(-2), coefficients.shape[-1]
    first, *others = (pixels.narrow(-1, shift * (places + step), places - _MARGIN * step) for shift in range(PATCH))
    return sum(others, first)


def _one_wave(wave: Tensor, rows: Tensor) -> Tensor:
    first, *others = (wave[shift] * each for shift, each in enumerate(_shifts(rows, 1)))
    return sum(others, first)


def _fourth_power(values: Tensor) -> Tensor:
    square = values * values
    return square * square
