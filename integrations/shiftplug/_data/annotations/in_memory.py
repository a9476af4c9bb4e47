"""Masks and boxes that a user's arrays or Dataset hold."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from shiftplug._core.errors import ShiftplugError
from shiftplug._data.annotations.boxes import checked_boxes, from_coco
from shiftplug._data.annotations.masks import MaskOptions, Masks, Values, as_values, mask_values


class MasksInMemory(Masks):
    """`mask_of` gives a row's array or PIL image, and `sizes` are those of the images."""

    def __init__(
        self,
        mask_of: Callable[[int], Any],
        sizes: Sequence[tuple[int, int]],
        names: Sequence[str],
        options: MaskOptions,
        source: str,
    ) -> None:
        self.mask_of, self.sizes, self.source = mask_of, sizes, source
        super().__init__(len(sizes), names, options)

    def name(self, row: int) -> str:
        return f"{row} of {self.source}"

    def size(self, row: int) -> tuple[int, int]:
        return self.sizes[row]

    def values(self, row: int) -> Values:
        mask, name = self.mask_of(row), self.name(row)
        if isinstance(mask, Tensor):  # NumPy has no bfloat16
            mask = mask.detach().cpu().float() if mask.is_floating_point() else mask.cpu()
        values = mask_values(mask, name) if isinstance(mask, Image.Image) else as_values(np.asarray(mask), name)
        if values.shape != (size := self.sizes[row]):
            raise ShiftplugError(
                f"the mask {name} is {values.shape[0]} x {values.shape[1]}, and its image is {size[0]} x {size[1]}; "
                "give them one size, resizing masks by nearest neighbour"
            )
        return values


def is_mask(target: Any) -> bool:
    return isinstance(target, Image.Image) or sum(side > 1 for side in getattr(target, "shape", ())) > 1


def are_boxes(target: Any) -> bool:
    """In torchvision's form, or as the list of COCO's annotations that its `CocoDetection` gives."""
    if isinstance(target, Mapping):
        return "boxes" in target or "image_id" in target  # torchvision's wrapper leaves only the id, with no object
    return isinstance(target, list) and all(isinstance(each, Mapping) for each in target)


def as_boxes(target: Any, source: str) -> dict[str, Tensor]:
    if not are_boxes(target):
        raise ShiftplugError(f"{source} has no dict of 'boxes' and 'labels', as the first has")
    if isinstance(target, list):
        return from_coco(target, source)
    form = getattr(getattr(target.get("boxes"), "format", None), "name", "XYXY")  # of torchvision's BoundingBoxes
    if form != "XYXY":
        raise ShiftplugError(f"{source} has boxes in the format {form}; convert them to XYXY")
    return checked_boxes(target if "boxes" in target else {"boxes": [], "labels": []}, source)
