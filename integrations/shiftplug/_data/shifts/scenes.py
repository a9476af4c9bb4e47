"""Repeated frames, cuts, and changes of light within a scene.

A scene that lasts for many frames is one image's worth of evidence. But it also shows a change much sooner: between
two photographs, three times less light is ordinary, while in one picture that stays the same it is a shift.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_SCENES = 16  # that a frame is compared with, so that this many cameras may take turns
_THUMBNAIL_SIDE = 6
_SAME_SCENE, _SAME_PICTURE = 0.6, 0.9  # correlations of thumbnails: the camera may have moved; and it has not
_MAX_REPEAT_DISTANCE = 0.55  # between image statistics: the root mean square, in usual standard deviations
_FLAT = 1e-3  # a thumbnail with less contrast than this shows nothing, as under a lens cap
_LASTING_FRAMES = 3  # that a scene must repeat to be steady, and that its change must last, so that a flash is none


class Frame(NamedTuple):
    scene: int  # the serial number of its scene's first frame
    distinct: bool = False  # it is that first frame
    changed: int = 0  # if a steady scene has changed, the frames that this has lasted


class Scenes(NamedTuple):
    """The first frame of each recent scene, the latest last; and then the latest frame in which nothing had changed."""

    thumbnails: Tensor
    scene_statistics: Tensor
    scene_serials: Tensor  # one fewer
    steady: int  # how many of the latest frames were repeats
    changed: int  # how many of the latest frames showed the same picture with other image statistics

    def follow(self, thumbnails: Tensor, rows: Tensor, serial: int, threshold: float) -> tuple["Scenes", list[Frame]]:
        """The scenes after more frames, and what each frame is. The next distinct one gets `serial`."""
        known, steady, changed = len(self.thumbnails), self.steady, self.changed
        thumbnails, rows = torch.cat([self.thumbnails, thumbnails]), torch.cat([self.scene_statistics, rows])
        repeats, changes = _compare(thumbnails, rows, threshold)
        recent, last, frames = dict(enumerate(self.scene_serials.tolist())), known - 1, []
        for row in range(known, len(rows)):
            latest = next(reversed(recent), last)
            first = (
                next((first for first in reversed(recent) if repeats[row][first]), None) if any(repeats[row]) else None
            )
            # The scene's first frame shows a fade; the last frame shows a sudden change while the camera moves.
            is_changed = steady >= _LASTING_FRAMES and (changes[row][latest] or changes[row][last])
            changed = changed + 1 if is_changed else 0
            if 0 < changed < _LASTING_FRAMES:
                frames.append(Frame(recent[latest]))
                continue
            if changed or first is None:
                frames.append(Frame(serial, distinct=True, changed=changed))
                recent = {} if changed else recent  # so that a return to the old light is noticed too
                recent[row], serial, steady, changed = serial, serial + 1, steady if changed else 0, 0
            else:
                recent[first], steady = recent.pop(first), steady + 1
                frames.append(Frame(recent[first]))
            if len(recent) > _SCENES:
                del recent[next(iter(recent))]
            last = row
        kept, serials = (torch.tensor(each, device="cpu") for each in ([*recent, last], [*recent.values()]))
        return Scenes(thumbnails[kept], rows[kept], serials, steady, changed), frames


def thumbnails_of(images: Tensor) -> Tensor:
    """Unit vectors on the CPU, whose products are correlations."""
    # Apple's MPS pools only to a side that divides the image's.
    small = F.adaptive_avg_pool2d(images if images.is_cuda else images.cpu(), _THUMBNAIL_SIDE).flatten(2).cpu()
    return F.normalize(F.pad((small - small.mean(2, keepdim=True)).flatten(1), (0, 1), value=_FLAT))


def _compare(thumbnails: Tensor, rows: Tensor, threshold: float) -> tuple[list[list[bool]], list[list[bool]]]:
    """For each pair of frames: whether one repeats the other, and whether it is the same picture, but changed."""
    correlations, flat = thumbnails @ thumbnails.T, thumbnails[:, -1] > _SAME_PICTURE
    rows = rows[:, :-1]  # the feature for JPEG's blocks jumps whenever an edge in the picture crosses their grid
    distances = torch.cdist(rows, rows) / rows.shape[1] ** 0.5
    repeats = (correlations > _SAME_SCENE) & (distances < _MAX_REPEAT_DISTANCE)
    same_picture = (correlations > _SAME_PICTURE) | flat | flat[:, None]
    changes = same_picture & (distances > max(threshold, _MAX_REPEAT_DISTANCE))
    return repeats.fill_diagonal_(False).tolist(), changes.tolist()
