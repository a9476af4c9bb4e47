"""A change of light within one unbroken shot of a video.

Between two photographs, three times less light is ordinary. In one picture that stays the same, it is a shift.
"""

from dataclasses import dataclass

from torch import Tensor

from plugin_vdp._plus.routing.repeats import thumbnails_of
from plugin_vdp._plus.routing.signature import usual_deviations

_THUMBNAIL_SIDE = 8
_SAME_PICTURE, _STILL = 0.85, 0.95  # correlations of thumbnails: the shot goes on; and the camera has not moved
_SAME_LOOK, _OTHER_LOOK = 0.3, 0.7  # between signatures: the root mean square, in usual deviations
_MIN_FRAMES = 4  # of the same look, that show it to be a video
_MIN_CHANGED_FRAMES = 3  # of another look, so that a flash is no shift


@dataclass(frozen=True)
class Shot:
    """Its frames are compared with one of them, which stays for as long as the camera is still."""

    thumbnail: Tensor  # empty before the first frame
    signature: Tensor
    frames: int  # that had this look
    changed: int  # the latest frames that had another

    def followed(self, images: Tensor, signatures: Tensor) -> tuple["Shot", list[tuple[int, Tensor]]]:
        """The shot after `images`. Also each frame at which a change has lasted, with the signature before it."""
        thumbnails = thumbnails_of(images, _THUMBNAIL_SIDE)
        deviations = usual_deviations(signatures.shape[1], images.device)
        if self.frames <= 1 and len(images) > 1 and (thumbnails[1:] * thumbnails[:-1]).sum(1).max() < _STILL:
            return Shot(thumbnails[-1], signatures[-1], 1, 0), []  # no video
        shot, changes = self, []
        for index, (thumbnail, signature) in enumerate(zip(thumbnails, signatures, strict=True)):
            correlation = float(thumbnail @ shot.thumbnail) if thumbnail.shape == shot.thumbnail.shape else 0
            if correlation < _SAME_PICTURE:
                shot = Shot(thumbnail, signature, 1, 0)
                continue
            # The last feature, for JPEG's blocks, jumps whenever an edge in the picture crosses their grid.
            distance = float(((signature - shot.signature) / deviations)[:-1].square().mean().sqrt())
            if distance > _OTHER_LOOK and shot.frames >= _MIN_FRAMES:
                if shot.changed + 1 < _MIN_CHANGED_FRAMES:
                    shot = Shot(shot.thumbnail, shot.signature, shot.frames, shot.changed + 1)
                else:
                    changes.append((index, shot.signature))
                    shot = Shot(thumbnail, signature, _MIN_CHANGED_FRAMES, 0)
            elif correlation > _STILL:
                shot = Shot(shot.thumbnail, shot.signature, shot.frames + (distance < _SAME_LOOK), 0)
            else:
                shot = Shot(thumbnail, signature, shot.frames + 1 if distance < _SAME_LOOK else 1, 0)
        return shot, changes
