"""The protocol clips: video that is simulated from still images, as by a camera that sways before each in turn."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from shiftplug._adaptation.evaluation.segments import StreamDomain
from shiftplug._data.image_set import ImageSet

CLIP_FRAMES = 12
_SWAY = 1 / 24  # of a side, at most


def as_clips(domain: StreamDomain) -> StreamDomain:
    """As many frames as the domain has images, from its first images. Draws from the global generator."""
    frames = (domain.rows[:, None] * CLIP_FRAMES + torch.arange(CLIP_FRAMES)).flatten()
    return replace(domain, data=_Frames(domain.data, int(torch.randint(2**31, ()))), rows=frames[: len(domain.rows)])


class _Frames(ImageSet):
    """Row `CLIP_FRAMES * i + t` is frame `t` of image `i`. It moves by whole pixels, so that noise is not blurred."""

    def __init__(self, stills: ImageSet, phase: int) -> None:
        super().__init__(stills.labels.repeat_interleave(CLIP_FRAMES), stills.classes, stills.origin["source"])
        self.stills, self.phase = stills, phase % 1000

    def read(self, rows: Tensor) -> Tensor:
        scenes, scene_of = (rows // CLIP_FRAMES).unique(return_inverse=True)
        stills = self.stills.batch(scenes)
        height, width = stills.shape[2:]
        down, across = (min(max(round(_SWAY * side), 1), side - 1) for side in (height, width))
        padded = F.pad(stills, (across, across, down, down), mode="reflect")
        time = (rows + self.phase).double()
        tops = (down * (1 + (0.9 * time).sin())).round().long().tolist()  # two rates, so that the path is no line
        lefts = (across * (1 + (0.55 * time).cos())).round().long().tolist()
        places = zip(scene_of.tolist(), tops, lefts, strict=True)
        return torch.stack([padded[scene, :, top : top + height, left : left + width] for scene, top, left in places])
