"""Opens an `.npz`, and checks what its headers claim before any array is allocated."""

import json
import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.lib import format as npy
from numpy.lib.npyio import NpzFile

from shiftplug._core.errors import ShiftplugError, check_version
from shiftplug._core.limits import check_memory

# What marks an .npz that a condensed set was exported as
EXPORT_FORMAT = "shiftplug.npz-export"
EXPORT_VERSION = 2  # only for a set with its own training settings; others are written as version 1

Header = tuple[tuple[int, ...], bool, np.dtype[Any]]  # the shape, whether it is in Fortran order, and the type


class NpzArchive(NpzFile):
    """Reads like NumPy's own. Objects are never unpickled."""

    source: str

    @contextmanager
    def member(self, key: str) -> Iterator[tuple[IO[bytes], Header]]:
        """An array's bytes, and its header."""
        assert self.zip is not None
        info = self.zip.getinfo(f"{key}.npy")
        with self.zip.open(info) as member:
            read = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
            shape, fortran_order, dtype = read(member)
            if not dtype.hasobject and math.prod(shape) * max(dtype.itemsize, 1) > info.file_size:
                raise ShiftplugError(
                    f"{self.source} is damaged: its {key!r} claims the shape {shape}, in {info.file_size:,} bytes; "
                    "save it again"
                )
            yield member, (shape, fortran_order, dtype)

    def __getitem__(self, key: str) -> Any:
        with self.member(key) as (_, (shape, _, dtype)):
            check_memory(shape, f"{key!r} of {self.source}", "save a smaller one, in C order", dtype.itemsize)
        return super().__getitem__(key)


@contextmanager
def open_npz(path: Path) -> Iterator[NpzArchive]:
    with path.open("rb") as file, NpzArchive(file, allow_pickle=False) as archive:
        archive.source = str(path)
        yield archive


def is_npz(path: Path) -> bool:
    """By its content, whatever its name."""
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return False
    with zipfile.ZipFile(path) as archive:
        return all(name.endswith(".npy") for name in archive.namelist())


def is_npz_export(archive: Mapping[str, Any]) -> bool:
    return "format" in archive and str(archive["format"]) == EXPORT_FORMAT


def read_npz_export(archive: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a `CondensedSet`."""
    check_version(int(archive["version"]), EXPORT_VERSION)
    lists = {key: archive[key].tolist() for key in ("labels", "classes", "mean", "std")}
    return lists | {"images": torch.from_numpy(archive["images"]), "provenance": json.loads(str(archive["provenance"]))}
