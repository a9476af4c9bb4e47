"""`denoise`, one side of the patches at a time. ONNX Runtime is slow at 2-D convolutions with so few channels."""

import torch
import torch.nn.functional as F
from torch import Tensor

from plugin_vdp._plus.frozen.median import median
from plugin_vdp._plus.frozen.tables import Tables, map_in_chunks
from plugin_vdp._plus.prompt.denoise import HALVE_FROM, MEDIAN_DEVIATIONS, PATCH, thresholds
from plugin_vdp._plus.prompt.spectrum import dct_matrix, mix_channels

_MARGIN = PATCH - 1
_MAX_SCAN_VALUES = 2**16  # in one step of the exported loop


class Denoiser(Tables):
    colour: Tensor
    waves: Tensor  # (wave, 1, pixel)
    averaging: Tensor  # (1, wave, pixel): the inverse, as the mean of the patches that hold a pixel
    averaging_across: Tensor  # the same, for each wave down

    def __init__(self, channels: int, device: torch.device) -> None:
        waves = dct_matrix(PATCH, device)
        averaging = waves.flip(1)[None] / PATCH
        across = averaging.repeat(PATCH, 1, 1)
        across[0, 0] = 0  # nothing is removed from a patch's mean
        colour = dct_matrix(channels, device)
        super().__init__(colour=colour, waves=waves[:, None], averaging=averaging, averaging_across=across)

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
        bands = F.conv1d(padded.view(-1, 1, padded.shape[2]), self.waves, dilation=width)  # (plane, wave down, place)
        limits, averaging = self._limits(bands, channels, width), self.averaging_across.repeat(bands.shape[0], 1, 1, 1)
        if torch.compiler.is_compiling() and bands.shape[1:].numel() > _MAX_SCAN_VALUES:  # a step for each band
            limits = torch.stack([limits] * PATCH, dim=1)
            bands, limits, averaging = (each.flatten(0, 1)[:, None] for each in (bands, limits, averaging))
        (removed,) = map_in_chunks(self._removed_across, bands, limits, averaging)
        noise = F.conv1d(removed.reshape(-1, PATCH, removed.shape[2]), self.averaging, dilation=width)
        return noise[..., : down * width].reshape(-1, channels, down, width)[..., :across]

    def _limits(self, bands: Tensor, channels: int, width: int) -> Tensor:
        """For each plane, the fourth power of each patch's threshold."""
        rows = bands.shape[2] // width
        finest = F.conv1d(bands[:, _MARGIN:], self.waves[_MARGIN:]).abs().view(-1, channels, rows, width)
        brightness = F.conv1d(bands.view(-1, channels * PATCH, bands.shape[2])[:, :1], self.waves[:1])
        finest, brightness = (each[:, :, :-1, :-_MARGIN] for each in (finest, brightness.view(-1, 1, rows, width)))
        deviation = median(finest[..., _MARGIN:-_MARGIN, _MARGIN:-_MARGIN].flatten(2))[..., None] / MEDIAN_DEVIATIONS
        limits = _fourth_power(thresholds(deviation, brightness, finest))
        return F.pad(limits, (0, _MARGIN, 0, 1)).view(-1, rows * width) + 1e-20

    def _removed_across(self, bands: Tensor, limits: Tensor, averaging: Tensor) -> tuple[Tensor]:
        count, places = bands.shape[1], limits.shape[-1]
        patches = F.conv1d(bands.view(-1, 1, bands.shape[2]), self.waves).view(-1, count * PATCH, places)
        limits = limits.view(-1, 1, places)
        return (F.conv1d(patches * (limits / (_fourth_power(patches) + limits)), averaging[0], groups=count),)


def _fourth_power(values: Tensor) -> Tensor:
    square = values * values
    return square * square
