"""Masks and boxes, whatever they are read from."""

from typing import Any, Literal

from torch import Tensor

from shiftplug._data.annotations.mapping import IGNORED, MappingLike, read_mapping

__all__ = ["IGNORED", "Annotations", "MappingLike", "read_mapping"]


class Annotations:
    """The masks or the boxes of a set, row by row. They keep the size of the image's file, however it is resized."""

    task: Literal["segmentation", "detection"]
    # By class index, or by category id. One that has no name, or a gap in the ids, is called by its number.
    # Masks with no list of names have as many as their highest class needs, which may differ between domains.
    classes: list[str]

    def target(self, row: int) -> Any:
        """A mask is a long tensor (H, W) of classes and `IGNORED`.

        Boxes are a dict of the tensors `boxes` (x1, y1, x2, y2), `labels`, `iscrowd` and `area`, and `size` (H, W).
        """
        raise NotImplementedError

    def objects(self, row: int) -> dict[str, Tensor]:
        """The target of an image with boxes, without `size`, for which its file may have to be opened."""
        raise NotImplementedError

    def size(self, row: int) -> tuple[int, int]:
        """The height and width of the image before it is resized."""
        raise NotImplementedError

    def check(self, rows: Tensor) -> None:
        """Refuse now any of `rows` that could not be read later."""
        for row in rows.tolist():
            self.target(row)


class AnnotationSubset(Annotations):
    def __init__(self, whole: Annotations, rows: list[int]) -> None:
        self.whole, self.rows, self.task, self.classes = whole, rows, whole.task, whole.classes

    def target(self, row: int) -> Any:
        return self.whole.target(self.rows[row])

    def objects(self, row: int) -> dict[str, Tensor]:
        return self.whole.objects(self.rows[row])

    def size(self, row: int) -> tuple[int, int]:
        return self.whole.size(self.rows[row])
