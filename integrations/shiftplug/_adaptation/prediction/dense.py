"""Reads the answer to one frame as a mask or as boxes, beside the untouched model's."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shiftplug._core.errors import ShiftplugError
from shiftplug._data.frames.frame import Sides
from shiftplug._models.tasks.choice import DETECTION, SEGMENTATION
from shiftplug._reports.drift.evidence import DenseAnswers

THRESHOLD = 0.5

_SAME_OBJECT = 0.5  # intersection over union
_NAMED_CLASSES = 3  # in the words for a frame

Found = dict[str, Tensor]


@dataclass(frozen=True)
class Reading:
    columns: dict[str, Any]
    answers: DenseAnswers


def check_threshold(threshold: Any) -> float:
    if isinstance(threshold, bool) or not (isinstance(threshold, int | float) and 0 <= threshold <= 1):
        raise ShiftplugError(f"threshold is the least score of a box, from 0 to 1, not {threshold!r}")
    return float(threshold)


def read_mask(logits: Tensor, source: Tensor, size: Sides, name: Callable[[int], str]) -> Reading:
    """Both are (1, classes, h, w). The mask has the frame's `size`; the rest is measured at the model's own."""
    own, untouched = (SEGMENTATION.predictions(each)[0] for each in (logits, source))
    mask = own if own.shape == size else SEGMENTATION.predictions(logits, size)[0]
    changed, confidence = float((own != untouched).float().mean()), float(logits.softmax(1).amax(1).mean())

    def in_words(labels: Tensor) -> str:
        counts = labels.flatten().bincount()
        largest = counts.argsort(descending=True, stable=True)[:_NAMED_CLASSES].tolist()
        return ", ".join(
            f"{_worded(name(label))} {counts[label] / labels.numel():.0%}" for label in largest if counts[label]
        )

    uncertainties = (float(SEGMENTATION.uncertainty(each)) for each in (logits, source))
    columns = {"mask": mask, "mask_file": None, "confidence": round(confidence, 4), "changed": round(changed, 4)}
    return Reading(columns, DenseAnswers(in_words(own), in_words(untouched), changed, *uncertainties))


def read_boxes(
    found: Found,
    source: Found,
    played: Sides,
    size: Sides,
    threshold: float,
    name: Callable[[int], str],
    *,
    every: bool = False,
) -> Reading:
    """Both are in the pixels of a frame of the size `played`. The boxes come back in those of its own `size`.

    With `every`, boxes under the threshold come back too, but are not compared.
    """
    own, untouched, kept = _above(found, threshold), _above(source, threshold), _above(found, 0 if every else threshold)
    corner, played_corner = (torch.tensor([width, height] * 2) for height, width in (size, played))
    boxes = (kept["boxes"] * corner / played_corner).clamp(min=0).minimum(corner)

    def in_words(labels: Tensor) -> str:
        counts = Counter(labels.tolist()).most_common()
        words = [f"{_worded(name(label))} ({count})" for label, count in counts[:_NAMED_CLASSES]]
        return ", ".join(words + ["and more"] * (len(counts) > _NAMED_CLASSES)) or "no box"

    changed, classes = _unmatched_share(own, untouched), list(map(name, kept["labels"].tolist()))
    words = in_words(own["labels"]), in_words(untouched["labels"])
    answers = DenseAnswers(*words, changed, *DETECTION.uncertainty([found, source]).tolist())
    return Reading(kept | {"boxes": boxes, "classes": classes, "changed": round(changed, 4)}, answers)


def _worded(name: str) -> str:
    return f"class {name}" if name.isdecimal() else name


def _above(found: Found, threshold: float) -> Found:
    """The surest first."""
    order = found["scores"].argsort(descending=True, stable=True)
    kept = order[found["scores"][order] >= threshold]
    return {key: values[kept] for key, values in found.items()}


def _unmatched_share(one: Found, other: Found) -> float:
    """Of the boxes of both: those for which the other has no box of that class in about that place."""
    from torchvision.ops import box_iou  # slow to import

    overlap = box_iou(one["boxes"], other["boxes"]) >= _SAME_OBJECT
    equal = (one["boxes"][:, None] == other["boxes"]).all(2)  # a box without area overlaps nothing
    same = (overlap | equal) & (one["labels"][:, None] == other["labels"])
    return int((~same.any(0)).sum() + (~same.any(1)).sum()) / max(sum(same.shape), 1)
