"""What `predict` gives for a frame in each task, and the rows that a file has for it."""

from collections.abc import Mapping
from typing import Any

from shiftplug._models.tasks.choice import CLASSIFICATION, DETECTION, SEGMENTATION

_BOX_COLUMNS = ("label", "class", "confidence", "x1", "y1", "x2", "y2")
COLUMNS = {
    CLASSIFICATION.name: ("file", "frame", "label", "class", "confidence", "source_label", "domain", "time"),
    SEGMENTATION.name: ("file", "frame", "mask_file", "confidence", "changed", "domain", "time"),
    DETECTION.name: ("file", "frame", *_BOX_COLUMNS, "changed", "domain", "time"),
}


def flat_rows(row: Mapping[str, Any], task: str) -> list[dict[str, Any]]:
    """A detector's frame has one for each box, or else one with no box, so that no frame is missing."""
    boxes: list[dict[str, Any]] = []
    if task == DETECTION.name:
        found = zip(row["labels"].tolist(), row["classes"], row["scores"].tolist(), row["boxes"].tolist(), strict=True)
        for label, name, score, corners in found:
            cells = label, name, round(score, 4), *(round(corner, 2) for corner in corners)
            boxes.append(dict(zip(_BOX_COLUMNS, cells, strict=True)))
    return [{key: box.get(key, row.get(key)) for key in COLUMNS[task]} for box in boxes or [{}]]
