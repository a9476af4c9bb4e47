"""Brings what a deployed graph returns into the form of its task: rows, maps or boxes."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from shiftplug._core.errors import ShiftplugError
from shiftplug._models.outputs import as_logits
from shiftplug._models.tasks.choice import DETECTION, SEGMENTATION
from shiftplug._models.tasks.task import DETECTION_KEYS, Detections, part_of

BOX_OUTPUTS = DETECTION_KEYS  # the names of an exported detector's outputs
BEFORE_ARGMAX = "export it with the scores of each class, before the argmax"


def answer_in(output: Any, images: Tensor, *, nhwc: bool) -> Tensor | Detections:
    """`images` are NCHW. A graph that takes them as `nhwc` gives its map in that layout too."""
    if isinstance(output, Mapping) and all(key in output for key in BOX_OUTPUTS):  # each has a row for each image
        rows = zip(*(output[key] for key in BOX_OUTPUTS), strict=True)
        return [dict(zip(BOX_OUTPUTS, found, strict=True)) for found in rows]
    if part_of(output, "pred_boxes") is not None:
        raise ShiftplugError(
            "the graph ends in a detector's raw queries, and does not say how to score them; give the model as "
            f"hf:NAME, or export it with the outputs {', '.join(BOX_OUTPUTS)}"
        )
    if DETECTION.recognises(output, images):
        return [{key: found[key] for key in BOX_OUTPUTS} for found in output]
    if isinstance(output, Tensor) and output.ndim > 2:
        if output.shape[1:].numel() == max(output.shape[1:]):
            return output.flatten(1)  # (N, classes, 1, 1), from a head that is a convolution
        if not output.is_floating_point():
            raise ShiftplugError(f"the model gives a mask of {output.dtype}; {BEFORE_ARGMAX}")
    if not SEGMENTATION.recognises(output, images):
        return as_logits(output, images.shape[0])
    scores = SEGMENTATION.read(output, images, None)  # type: ignore[arg-type]
    return scores.permute(0, 3, 1, 2) if nhwc and _has_classes_last(scores, images) else scores


def _has_classes_last(scores: Tensor, images: Tensor) -> bool:
    """Unless only its last two sides have the proportions of the image."""
    height, width = images.shape[2:]
    first, last = (abs(rows / columns - height / width) for rows, columns in (scores.shape[1:3], scores.shape[2:]))
    return first <= last
