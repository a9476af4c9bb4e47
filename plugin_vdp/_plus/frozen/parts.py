"""The parts of several prompts. Each takes images, and the place of each image's prompt in the list."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plugin_vdp._plus.frozen.denoiser import Denoiser
from plugin_vdp._plus.frozen.tables import Tables
from plugin_vdp._plus.frozen.waves import Waves
from plugin_vdp._plus.prompt.exposure import brighten, stretch_levels
from plugin_vdp._plus.prompt.repair import LEVELS, chance_lost, levels_of, remove_pattern
from plugin_vdp._plus.prompt.transform import Adjustment, Prompt


class FillLost(Tables):
    shares: Tensor
    miss: Tensor
    neighbours: Tensor

    def __init__(self, prompts: Sequence[Prompt]) -> None:
        found = torch.stack([prompt.lost for prompt in prompts])
        neighbours = found.new_tensor([[[[1, 3, 1], [3, 0, 3], [1, 3, 1]]]])
        super().__init__(shares=found[:, :LEVELS], miss=found[:, LEVELS].view(-1, 1, 1, 1), neighbours=neighbours)

    def forward(self, images: Tensor, places: Tensor) -> Tensor:
        prior = self.shares.index_select(0, places).gather(1, levels_of(images).flatten(1)).view_as(images)
        lost = chance_lost(images, self._from_neighbours(images, prior), prior, rows(self.miss, places))
        return images + lost * (self._from_neighbours(images, lost) - images)

    def _from_neighbours(self, images: Tensor, lost: Tensor) -> Tensor:
        weights = 1.001 - lost
        return self._around(weights * images) / self._around(weights)

    def _around(self, values: Tensor) -> Tensor:
        channels = values.shape[1]
        padded = F.pad(values, (1, 1, 1, 1), mode="reflect")
        return F.conv2d(padded, self.neighbours.expand(channels, -1, -1, -1), groups=channels)


class RemovePattern(Tables):
    patterns: Tensor

    def __init__(self, prompts: Sequence[Prompt]) -> None:
        super().__init__(patterns=torch.cat([prompt.pattern for prompt in prompts]))

    def forward(self, images: Tensor, places: Tensor) -> Tensor:
        return remove_pattern(images, rows(self.patterns, places))


class DampPeaks(Tables):
    gains: Tensor

    def __init__(self, prompts: Sequence[Prompt], waves: Waves) -> None:
        super().__init__(gains=waves.arranged(torch.stack([prompt.peaks for prompt in prompts])))
        self.waves = waves

    def forward(self, images: Tensor, places: Tensor) -> Tensor:
        return self.waves.scaled(images, rows(self.gains, places))


class SameForAll(nn.Module):
    """A part that has no numbers of its own."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, images: Tensor, places: Tensor) -> Tensor:
        return self.function(images)


class Adjust(Tables):
    mean: Tensor
    wave_gains: Tensor
    gain: Tensor
    offset: Tensor
    curve: Tensor
    frame: Tensor

    def __init__(self, prompts: Sequence[Prompt], waves: Waves, like: Tensor) -> None:
        each = [vars(Adjustment.of(like, prompt.theta[None], prompt.mean)) for prompt in prompts]
        tables = {name: torch.cat([own[name] for own in each]) for name in each[0]}
        super().__init__(**tables | {"wave_gains": waves.arranged(tables["wave_gains"])})
        self.waves = waves

    def forward(self, images: Tensor, places: Tensor) -> Tensor:
        images = self.waves.scaled(images - rows(self.mean, places), rows(self.wave_gains, places))
        images = (images * rows(self.gain, places) + rows(self.offset, places)).clamp(0, 1)
        return (images + _sines(images, rows(self.curve, places))).clamp(0, 1) * rows(self.frame, places)


def _sines(images: Tensor, curve: Tensor) -> Tensor:
    """The sum of the curve's three sines, from one sine and one cosine."""
    first, second, third = curve[:, :1] / 5, curve[:, 1:2] / 10, curve[:, 2:] / 15
    angle = math.pi * images
    cosine = angle.cos()
    return angle.sin() * (first - third + cosine * (2 * second + 4 * third * cosine))


def rows(table: Tensor, places: Tensor) -> Tensor:
    """A row for each image, or the only one, which broadcasts."""
    return table if table.shape[0] == 1 else table.index_select(0, places)


def parts_of(prompts: Sequence[Prompt], waves: Waves, like: Tensor) -> list[tuple[nn.Module, list[bool]]]:
    """In the order of `Prompt`: each part that some prompt has, built from those that have it, and which they are."""
    kinds: list[tuple[Callable[[Prompt], object], Callable[[list[Prompt]], nn.Module]]] = [
        (lambda prompt: len(prompt.lost), FillLost),
        (lambda prompt: len(prompt.pattern), RemovePattern),
        (lambda prompt: len(prompt.peaks), lambda users: DampPeaks(users, waves)),
        (lambda prompt: prompt.denoise, lambda _: Denoiser(like.shape[1], like.device)),
        (lambda prompt: prompt.exposure, lambda _: SameForAll(brighten)),
        (lambda prompt: prompt.levels, lambda _: SameForAll(stretch_levels)),
        (lambda prompt: prompt.adjusts, lambda users: Adjust(users, waves, like)),
    ]
    return [
        (build(users), [bool(has(prompt)) for prompt in prompts])
        for has, build in kinds
        if (users := list(filter(has, prompts)))
    ]
