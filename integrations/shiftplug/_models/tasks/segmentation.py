"""A class for each pixel."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shiftplug._core.errors import ShiftplugError
from shiftplug._core.runtime import explain_out_of_memory
from shiftplug._models.tasks.task import Task, Warp, described, entropy, is_scores, main_output, part_of

_LOGITS_NAMES = ("logits", "out")  # in transformers, and in torchvision
_LEAST_SCORE = 1e-6  # of a class that no query claims


class Segmentation(Task):
    """Its answer is logits (N, classes, h, w), at the model's own resolution."""

    name = "segmentation"

    def recognises(self, output: Any, images: Tensor) -> bool:
        """Three dimensions may also be a transformer's tokens, so they count only at the size of the images."""
        if part_of(output, "masks_queries_logits") is not None:
            return True
        logits = main_output(output, *_LOGITS_NAMES)
        return is_scores(logits, 4) or (is_scores(logits, 3) and logits.shape[1:] == images.shape[2:])

    def read(self, output: Any, images: Tensor, network: nn.Module) -> Tensor:
        if (masks := part_of(output, "masks_queries_logits")) is not None:
            return _from_queries(part_of(output, "class_queries_logits"), masks)
        logits, count = main_output(output, *_LOGITS_NAMES), images.shape[0]
        if is_scores(logits, 2, 3):  # `.squeeze()` removed the one class, the one image, or both
            logits = logits[:, None] if count > 1 else logits.reshape(1, -1, *logits.shape[-2:])
        if not (is_scores(logits, 4) and logits.shape[0] == count):
            raise ShiftplugError(
                f"a segmentation model must return scores (images, classes, height, width), not {described(logits)}"
            )
        return logits

    def uncertainty(self, answer: Tensor) -> Tensor:
        return entropy(answer).mean(dim=(1, 2))

    def flipped(self, answer: Tensor, width: int) -> Tensor:
        return answer.flip(3)

    def warped(self, answer: Tensor, warp: Warp, size: Sequence[int]) -> tuple[Tensor, Tensor]:
        down, across = ((2 * torch.arange(side, device=answer.device) + 1) / side - 1 for side in answer.shape[2:])
        x, y = warp.sources(across, down[:, None])
        return warp(_finite(answer)), ((x.abs() <= 1) & (y.abs() <= 1)).expand(len(answer), -1, -1)

    def predictions(self, answer: Tensor, size: Sequence[int] | None = None) -> Tensor:
        if size is None or tuple(size) == answer.shape[2:]:
            return answer.max(dim=1).indices  # the same as argmax, which is slower on a CPU
        return torch.stack([winners(scores, size, range(len(scores))) for scores in answer])


def winners(scores: Tensor, size: Sequence[int], outputs: Sequence[int]) -> Tensor:
    """For each pixel, which of the `outputs` in `scores` (classes, h, w) is highest at `size`. The first wins a tie.

    One class is enlarged at a time: 150 at once would take 5 GB at 4K.
    """
    with explain_out_of_memory(f"a mask is made at its frame's own size, {size[0]} x {size[1]}, so shrink the files"):
        best = scores.new_full(tuple(size), -torch.inf, dtype=torch.float32)
        found = torch.zeros_like(best)
        for place, output in enumerate(outputs):
            own = _finite(scores[output].detach().float())
            values = F.interpolate(own[None, None], tuple(size), mode="bilinear")[0, 0]
            found.masked_fill_(values > best, place)
            torch.maximum(best, values, out=best)
        return found.long()


def _finite(logits: Tensor) -> Tensor:
    """Blending a masked class's -inf would give NaN."""
    return logits.clamp(min=torch.finfo(logits.dtype).min / 2)


def _from_queries(classes: Tensor, masks: Tensor) -> Tensor:
    """MaskFormer's semantic scores, as logits. The last class of a query is "no object"."""
    scores = torch.einsum("nqc,nqhw->nchw", classes.softmax(dim=2)[..., :-1], masks.sigmoid())
    return (scores + _LEAST_SCORE).log()
