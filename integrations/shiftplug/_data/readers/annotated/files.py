"""Image files with masks or boxes, each read at its own size."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from PIL import ExifTags
from torch import Tensor

from shiftplug._data.annotations import Annotations
from shiftplug._data.image_set import stacked
from shiftplug._data.labels import Labels
from shiftplug._data.readers.deep_pixels import Range
from shiftplug._data.readers.image_files import is_grey, open_image, upright_size
from shiftplug._data.readers.pictures import FileSet
from shiftplug._data.spellings import ending


class AnnotatedFiles(FileSet):
    """`files` are in playing order."""

    annotations: Annotations

    def __init__(self, folder: Path, files: Sequence[str], annotations: Annotations, pixel_range: Range | None) -> None:
        super().__init__(folder, files, Labels(torch.zeros(len(files), dtype=torch.long), []), pixel_range)
        self.annotate(annotations)

    def read(self, rows: Tensor) -> Tensor:
        to = replace(self.preprocessing, channels=self.preprocessing.channels or self._channels)
        return stacked([self._decoded(row, to) for row in rows.tolist()], self.origin["source"])

    def check(self, rows: Tensor) -> None:
        self.annotations.check(rows)  # which decodes each PNG, to learn its rotation
        super().check(rows[torch.tensor([ending(self.files[row]) != "png" for row in rows.tolist()], dtype=torch.bool)])

    def order(self) -> Tensor:
        return torch.arange(len(self))

    def frame_order(self) -> Tensor:
        return self.order()

    @cached_property
    def _channels(self) -> int:
        for row in range(len(self)):
            with self.open(row) as image:
                if not is_grey(image):
                    return 3
        return 1


def size_and_orientation(path: Path) -> tuple[tuple[int, int], int]:
    """An image's upright height and width, and its EXIF orientation, which is 1 if it is stored upright."""
    with open_image(path) as image:
        if ending(path.name) == "png":  # its tags may follow its pixels
            image.load()
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return upright_size(image), orientation if orientation in range(2, 9) else 1
