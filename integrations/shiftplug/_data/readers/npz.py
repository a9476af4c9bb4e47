"""`.npz` files of images and labels. Large ones are read a piece at a time."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from torch import Tensor

from shiftplug._core.errors import ShiftplugError, one_line, short_list
from shiftplug._core.limits import check_images
from shiftplug._data import disk_array as disk_array
from shiftplug._data.arrays import ArraySet, as_images, with_labels
from shiftplug._data.readers.npz_archive import NpzArchive, is_npz_export, open_npz, read_npz_export


def reads(path: Path) -> bool:
    return path.suffix.lower() == ".npz" and path.is_file()


def read(path: Path) -> ArraySet:
    try:
        with open_npz(path) as archive:
            if not {"images", "labels"} <= set(archive.files):
                raise ShiftplugError(
                    f"{path} must hold 'images' and 'labels'; it has {short_list(archive.files) or 'nothing'}"
                )
            if is_npz_export(archive):  # unclipped, so not held to the range of pixels
                found = read_npz_export(archive)
                return with_labels(found["images"], found["labels"], found["classes"], source=str(path))
            labels, classes = archive["labels"], archive.get("classes")
            return with_labels(_images(archive, str(path)), labels, classes, source=str(path))
    except ShiftplugError:
        raise
    except Exception as error:  # NumPy, zipfile and zlib each have their own
        raise ShiftplugError(f"cannot read {path} as an .npz of plain arrays: {one_line(error)}") from error


def _images(archive: NpzArchive, source: str) -> Tensor | disk_array.DiskArray:
    with archive.member("images") as (member, (shape, by_column, dtype)):
        large = math.prod(shape) * dtype.itemsize > disk_array.MEMORY_BYTES
        if large and len(shape) in (3, 4) and not by_column:
            check_images(shape[0], shape[1:], source)
            room = math.prod(shape) * (1 if dtype.kind in "ui" else 4)
            return disk_array.DiskArray(_pieces(member, shape, dtype, source), room)
    return as_images(archive["images"], source)


def _pieces(member: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any], source: str) -> Iterator[Tensor]:
    step = disk_array.piece_rows(shape[1:])
    for start in range(0, shape[0], step):
        part = (min(step, shape[0] - start), *shape[1:])
        yield as_images(np.frombuffer(member.read(math.prod(part) * dtype.itemsize), dtype).reshape(part), source)
