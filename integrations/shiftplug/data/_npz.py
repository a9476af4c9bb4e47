"""`.npz` files of images and labels. Large ones are read a piece at a time."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.lib.npyio import NpzFile
from torch import Tensor

from shiftplug._errors import ShiftplugError, brief, some
from shiftplug.data import _shelf
from shiftplug.data._arrays import ArraySet, as_images, labelled
from shiftplug.data._npz_export import is_npz_export, read_npz_export


def read_npz(path: Path) -> ArraySet:
    try:
        with path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
            if not {"images", "labels"} <= set(archive.files):
                raise ShiftplugError(
                    f"{path} must hold 'images' and 'labels'; it has {some(archive.files) or 'nothing'}"
                )
            if is_npz_export(archive):  # unclipped, so not held to the range of pixels
                found = read_npz_export(archive)
                return labelled(found["images"], found["labels"], found["classes"], source=str(path))
            labels, classes = archive["labels"], archive.get("classes")
            return labelled(_images(archive, str(path)), labels, classes, source=str(path))
    except ShiftplugError:
        raise
    except Exception as error:  # NumPy, zipfile and zlib each have their own
        raise ShiftplugError(f"cannot read {path} as an .npz of plain arrays: {brief(error)}") from error


def _images(archive: Any, source: str) -> Tensor | _shelf.Shelf:
    if "images.npy" in archive.zip.namelist() and archive.zip.getinfo("images.npy").file_size > _shelf.MEMORY_BYTES:
        with archive.zip.open("images.npy") as member:
            header = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
            shape, by_column, dtype = header(member)
            if len(shape) in (3, 4) and not by_column:
                return _shelf.Shelf(_pieces(member, shape, dtype, source))
    return as_images(archive["images"], source)


def _pieces(member: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any], source: str) -> Iterator[Tensor]:
    step = _shelf.piece_rows(shape[1:])
    for start in range(0, shape[0], step):
        part = (min(step, shape[0] - start), *shape[1:])
        yield as_images(np.frombuffer(member.read(math.prod(part) * dtype.itemsize), dtype).reshape(part), source)
