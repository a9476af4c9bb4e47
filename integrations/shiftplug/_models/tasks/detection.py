"""A box, a class and a score for each object."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shiftplug._core.errors import ShiftplugError
from shiftplug._models.tasks.task import DETECTION_KEYS, Detections, Task, Warp, described, is_scores, part_of

_EPSILON = 1e-6  # keeps a score's logarithm finite


class Detection(Task):
    """Its answer is `Detections`, which is torchvision's form. No box is left out for a low score."""

    name = "detection"

    def recognises(self, output: Any, images: Tensor) -> bool:
        return _is_listed(output) or part_of(output, "pred_boxes") is not None

    def read(self, output: Any, images: Tensor, network: nn.Module) -> Detections:
        if _is_listed(output) and len(output) == images.shape[0]:
            return [{key: found[key] for key in DETECTION_KEYS} for found in output]
        logits, boxes = part_of(output, "logits", "pred_logits"), part_of(output, "pred_boxes")
        if not (is_scores(logits, 3) and is_scores(boxes, 3)):
            raise ShiftplugError(
                "a detector must return a dict of boxes, scores and labels for each image, as torchvision's do, or "
                f"logits and pred_boxes, as transformers' do; not {described(output)}"
            )
        return _from_queries(logits, boxes, images, sigmoid=_stated_classes(network) == logits.shape[2])

    def uncertainty(self, answer: Detections) -> Tensor:
        """Whether each box is an object, weighted by its score. An image without boxes has the most that there is."""
        entropies = []
        for found in answer:
            scores = torch.cat([found["scores"].float(), found["scores"].new_full((1,), 0.5).float()])
            weights = torch.cat([scores[:-1], scores.new_full((1,), _EPSILON)])
            p = scores.clamp(_EPSILON, 1 - _EPSILON)
            entropies.append(-(weights * (p * p.log() + (1 - p) * (1 - p).log())).sum() / weights.sum())
        return torch.stack(entropies)

    def flipped(self, answer: Detections, width: int) -> Detections:
        def mirrored(boxes: Tensor) -> Tensor:
            left, top, right, bottom = boxes.unbind(1)
            return torch.stack([width - right, top, width - left, bottom], dim=1)

        return [found | {"boxes": mirrored(found["boxes"])} for found in answer]

    def warped(self, answer: Detections, warp: Warp, size: Sequence[int]) -> tuple[Detections, Tensor]:
        """Each box becomes the one around its moved corners, cut to the frame. A box that left it is dropped."""
        back, moved = warp.inverse(), []
        for found in answer:
            boxes = found["boxes"].to(torch.promote_types(found["boxes"].dtype, torch.float32))
            half = boxes.new_tensor([size[1], size[0]] * 2) / 2
            boxes = boxes / half - 1
            x, y = (each.flatten(1) for each in back.sources(boxes[:, 0::2, None], boxes[:, None, 1::2]))
            boxes = (torch.stack([x.amin(1), y.amin(1), x.amax(1), y.amax(1)], dim=1).clamp(-1, 1) + 1) * half
            kept = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
            moved.append({key: value[kept] for key, value in (found | {"boxes": boxes}).items()})
        return moved, answer[0]["scores"].new_ones(len(answer), dtype=torch.bool)

    def predictions(self, answer: Detections, size: Sequence[int] | None = None) -> Detections:
        return answer


def _is_listed(output: Any) -> bool:
    if not (isinstance(output, list | tuple) and output):
        return False
    return all(isinstance(found, Mapping) and all(key in found for key in DETECTION_KEYS) for found in output)


def _stated_classes(network: nn.Module) -> int | None:
    counts = (getattr(getattr(module, "config", None), "num_labels", None) for module in network.modules())
    return next((count for count in counts if count is not None), None)


def _from_queries(logits: Tensor, boxes: Tensor, images: Tensor, *, sigmoid: bool) -> Detections:
    """DETR's last class is "no object". Its later kin have no such class, and score each pair of query and class."""
    centres, sides = boxes.float().split(2, dim=2)  # as shares of the image
    height, width = images.shape[2:]
    corners = torch.cat([centres - sides / 2, centres + sides / 2], dim=2)
    corners = corners * corners.new_tensor([width, height, width, height])
    if sigmoid:
        scores, pairs = logits.float().sigmoid().flatten(1).topk(logits.shape[1])
        labels, corners = pairs % logits.shape[2], corners.take_along_dim(pairs[..., None] // logits.shape[2], dim=1)
    else:
        scores, labels = logits.float().softmax(dim=2)[..., :-1].max(dim=2)
    return [dict(zip(DETECTION_KEYS, found, strict=True)) for found in zip(corners, scores, labels, strict=True)]
