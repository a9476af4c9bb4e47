"""Masks that are image files."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from shiftplug._core.errors import ShiftplugError
from shiftplug._data.annotations.mapping import COLOURS
from shiftplug._data.annotations.mask_pictures import mask_values
from shiftplug._data.annotations.masks import MaskOptions, Masks, Values
from shiftplug._data.readers.annotated.files import size_and_orientation
from shiftplug._data.readers.image_files import has_pages, open_image


class MaskFiles(Masks):
    def __init__(
        self, images: Sequence[Path], masks: Sequence[Path], names: Sequence[str], options: MaskOptions
    ) -> None:
        self.images, self.masks = images, masks
        self._sizes: dict[int, tuple[int, int]] = {}
        super().__init__(len(masks), names, options)

    def name(self, row: int) -> str:
        return str(self.masks[row])

    def values(self, row: int) -> Values:
        with open_image(self.masks[row]) as mask:
            if has_pages(mask):
                raise ShiftplugError(f"the mask {self.name(row)} has several pages; save each as a mask of its own")
            by_colour = mask.mode == "P" and (self.labelmap or max(self.mapping or [0]) >= COLOURS)
            return mask_values(mask.convert("RGB") if by_colour else mask, self.name(row))

    def target(self, row: int) -> Tensor:
        self.size(row)
        return super().target(row)

    def size(self, row: int) -> tuple[int, int]:
        if row not in self._sizes:
            self._sizes[row] = _shared_size(self.images[row], self.masks[row])
        return self._sizes[row]


def _shared_size(image: Path, mask: Path) -> tuple[int, int]:
    (size, orientation), (mask_size, mask_orientation) = size_and_orientation(image), size_and_orientation(mask)
    # A mask with no tag may have been drawn on the upright image or on the stored one. Only its size can tell.
    drawn_upright = size == mask_size and size[0] != size[1] and orientation > 4 and mask_orientation == 1
    if orientation != mask_orientation and sorted(size) == sorted(mask_size) and not drawn_upright:
        raise ShiftplugError(
            f"{image} and its mask {mask} differ in EXIF rotation, so they may not line up; "
            "save both the same way up, with no orientation tag"
        )
    if size != mask_size:
        raise ShiftplugError(
            f"the mask {mask} is {mask_size[0]} x {mask_size[1]}, and its image {image} is {size[0]} x {size[1]}; "
            "give them one size, resizing masks by nearest neighbour"
        )
    return size
