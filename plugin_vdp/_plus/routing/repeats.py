"""Near-identical frames. A scene that lasts for many frames is one image's worth of evidence."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from plugin_vdp._plus.routing.signature import usual_deviations

_SCENES = 16  # that a frame is compared with, so that this many cameras may take turns
_THUMBNAIL_SIDE = 4
_MIN_CORRELATION = 0.7  # between the thumbnails of two frames of one scene
_MAX_DISTANCE = 0.55  # between their signatures: the root mean square, in usual deviations
_MAX_STRICT_DISTANCE = 1.0  # in any one feature
_FLAT = 1e-3  # a thumbnail with less contrast than this is like any other such one
_CHUNK = 256  # frames that are compared with each other at once


@dataclass(frozen=True)
class Scenes:
    """The first frame of each recent scene."""

    thumbnails: Tensor
    signatures: Tensor

    def matched(self, images: Tensor, signatures: Tensor, strict: bool = False) -> tuple["Scenes", Tensor, Tensor]:
        """The scenes after `images`; the signature of each image's scene; and whether the image began that scene.

        If `strict`, no single feature may differ much. Street scenes are all alike, even in fog and out of it.
        """
        scenes, found, began = self, [], []
        for thumbnails, own in zip(
            thumbnails_of(images, _THUMBNAIL_SIDE).split(_CHUNK), signatures.split(_CHUNK), strict=True
        ):
            known = len(scenes.thumbnails)
            frames = Scenes(torch.cat([scenes.thumbnails, thumbnails]), torch.cat([scenes.signatures, own]))
            recent, firsts = list(range(known)), []
            for frame, alike in enumerate(frames._alike(strict)[known:].tolist(), start=known):
                firsts.append(next((first for first in reversed(recent) if alike[first]), frame))
                began.append(firsts[-1] == frame)
                recent = [*(first for first in recent if first != firsts[-1]), firsts[-1]][-_SCENES:]
            kept = torch.tensor(recent)
            scenes = Scenes(frames.thumbnails[kept], frames.signatures[kept])
            found.append(frames.signatures[torch.tensor(firsts)])
        return scenes, torch.cat(found), torch.tensor(began, device=images.device)

    def _alike(self, strict: bool) -> Tensor:
        features = self.signatures.shape[1]
        scaled = self.signatures / usual_deviations(features, self.signatures.device)
        near = torch.cdist(scaled, scaled) < _MAX_DISTANCE * features**0.5
        if strict:
            near &= (scaled[:, None] - scaled).abs().amax(2) < _MAX_STRICT_DISTANCE
        return near & (self.thumbnails @ self.thumbnails.T > _MIN_CORRELATION)


def thumbnails_of(images: Tensor, side: int) -> Tensor:
    """Unit vectors, whose products are correlations."""
    # Apple's MPS pools only to a side that divides the image's.
    small = F.adaptive_avg_pool2d(images if images.is_cuda else images.cpu(), side).flatten(2).to(images.device)
    return F.normalize(F.pad((small - small.mean(2, keepdim=True)).flatten(1), (0, 1), value=_FLAT))
