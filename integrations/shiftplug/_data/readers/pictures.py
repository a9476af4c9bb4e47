"""Sets of encoded images, which may differ in size and mode: files, or the rows of a table."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from natsort import natsort_keygen
from PIL import Image
from torch import Tensor

from shiftplug._core.errors import ShiftplugError
from shiftplug._data.annotations import Annotations
from shiftplug._data.image_set import Findings, ImageSet, stacked
from shiftplug._data.labels import Labels, no_labels
from shiftplug._data.preprocessing import Preprocessing, Values
from shiftplug._data.readers.image_files import (
    Range,
    Ranges,
    as_bytes,
    deep_values,
    has_pages,
    is_grey,
    open_image,
    upright_size,
)
from shiftplug._data.spellings import ending


class PictureSet(ImageSet):
    """A subclass gives `open`. No image is held in memory."""

    fits_any_shape = True

    def __init__(
        self, labels: Labels, source: str, pixel_range: Range | None = None, findings: Findings | None = None
    ) -> None:
        super().__init__(labels.values, labels.classes, source, labels.numbers)
        self.findings = findings or self.findings
        # These two are found when first needed, and all copies share them.
        self._shapes: list[tuple[int, Counter[tuple[int, int]]]] = []
        self._range_of = Ranges(pixel_range, source, self._deep_values)

    def open(self, row: int) -> AbstractContextManager[Image.Image]:
        raise NotImplementedError

    def read(self, rows: Tensor) -> Tensor:
        to = self.preprocessing
        if not (to.channels and to.size):
            channels, sizes = self._channels_and_sizes()
            to = replace(to, channels=to.channels or channels, size=to.size or sizes.most_common(1)[0][0])
        return torch.stack([self._decoded(row, to) for row in rows.tolist()])

    def check(self, rows: Tensor) -> None:
        for row in rows.tolist():
            with self.open(row) as image:
                self._require_one_frame(image)
                image.draft(None, (1, 1))  # a JPEG is read to its end, but decoded at an eighth of its size
                if (values := deep_values(image)) is not None:
                    self._range_of(values)
                image.load()

    def uniform_size(self) -> tuple[int, int] | None:
        first, *others = self._channels_and_sizes()[1]
        return None if others else first

    def stored_images(self, rows: Tensor) -> Iterator[Values]:
        for row in rows.tolist():
            with self.open(row) as image:
                values = deep_values(image)
                values = as_bytes(image, Preprocessing()).permute(1, 2, 0).numpy() if values is None else values
            yield np.atleast_3d(values)[..., :3]

    def _decoded(self, row: int, to: Preprocessing) -> Tensor:
        with self.open(row) as image:
            self._require_one_frame(image)
            return as_bytes(image, to, self._range_of)

    def _require_one_frame(self, image: Image.Image) -> None:
        name = getattr(getattr(image, "fp", None), "name", f"an image of {self.origin['source']}")
        if has_pages(image):
            raise ShiftplugError(f"{name} has several frames or pages, and one label; save each as an image of its own")

    def _deep_values(self) -> Iterator[Values | None]:
        for row in range(len(self)):
            with self.open(row) as image:
                values = deep_values(image)
            yield values

    def _channels_and_sizes(self) -> tuple[int, Counter[tuple[int, int]]]:
        """One channel if every image is grey, or else three; and how many images have each height and width."""
        if not self._shapes:
            sizes: Counter[tuple[int, int]] = Counter()
            grey = True
            for row in range(len(self)):
                with self.open(row) as image:
                    sizes[upright_size(image)] += 1
                    grey &= is_grey(image)
            self._shapes.append((1 if grey else 3, sizes))
        return self._shapes[0]


class FileSet(PictureSet):
    """Image files. `files` are their paths from `folder`."""

    def __init__(
        self,
        folder: Path,
        files: Sequence[str],
        labels: Labels,
        pixel_range: Range | None = None,
        findings: Findings | None = None,
    ) -> None:
        super().__init__(labels, str(folder), pixel_range, findings)
        self.folder, self.files = folder, files

    def open(self, row: int) -> AbstractContextManager[Image.Image]:
        return open_image(self.folder / self.files[row])

    def files_of(self, rows: Tensor) -> tuple[Path, list[str]]:
        return self.folder, [self.files[row] for row in rows.tolist()]

    def order(self) -> Tensor:
        return torch.randperm(len(self))

    def frame_order(self) -> Tensor:
        return torch.tensor(sorted(range(len(self)), key=self._frame_keys().__getitem__))

    def _frame_keys(self) -> Sequence[tuple[object, ...]]:
        return list(map(natsort_keygen(), self.files))


class ClassFolderSet(FileSet):
    """Each path of `files` starts with its class's folder."""

    def _frame_keys(self) -> Sequence[tuple[object, ...]]:
        """By name across the class folders; or, if a name comes twice, one folder after another as separate clips."""
        natural = natsort_keygen()
        paths = [file.rpartition(".")[0].split("/") for file in self.files]
        if all(path[-1].startswith(path[0]) and not path[0].isdecimal() for path in paths):  # as in cat/cat_17.png
            paths = [[*path[:-1], path[-1].removeprefix(path[0])] for path in paths]
        keys = [tuple(map(natural, path)) for path in paths]
        return [key[1:] for key in keys] if len({key[1:] for key in keys}) == len(keys) else keys


class AnnotatedFiles(FileSet):
    """Image files with masks or boxes, each read at its own size and in the order of `files`."""

    annotations: Annotations

    def __init__(
        self,
        folder: Path,
        files: Sequence[str],
        annotations: Annotations,
        pixel_range: Range | None,
        findings: Findings,
    ) -> None:
        super().__init__(folder, files, no_labels(len(files)), pixel_range, findings)
        self.annotate(annotations)

    def read(self, rows: Tensor) -> Tensor:
        to = replace(self.preprocessing, channels=self.preprocessing.channels or self._channels)
        return stacked([self._decoded(row, to) for row in rows.tolist()], self.origin["source"])

    def check(self, rows: Tensor) -> None:
        self.annotations.check(rows)  # which decodes each PNG, to learn its rotation
        super().check(rows[torch.tensor([ending(self.files[row]) != "png" for row in rows.tolist()], dtype=torch.bool)])

    def order(self) -> Tensor:
        return torch.arange(len(self))

    frame_order = order

    @cached_property
    def _channels(self) -> int:
        for row in range(len(self)):
            with self.open(row) as image:
                if not is_grey(image):
                    return 3
        return 1
