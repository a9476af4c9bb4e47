"""Rows that are too many for memory, kept in a temporary file that vanishes with the process, however that ends."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shiftplug._core.errors import ShiftplugError

MEMORY_BYTES = 2**26  # more than this goes to a file
PIECE_VALUES = 2**20  # read at once
# Up to this many bytes are read and not mapped: `numpy.memmap` takes two to three times as long for a random batch of
# small images. Windows cannot read at an offset without moving the position that threads share.
_READ_BYTES = 2**30 if hasattr(os, "preadv") else 0


def piece_rows(shape: Sequence[int]) -> int:
    """How many rows of `shape` make a piece."""
    return max(1, PIECE_VALUES // max(1, int(np.prod(shape))))


class TemporaryBytes:
    """They are written once, and then read from any thread or forked process."""

    def __init__(self, pieces: Iterable[bytes | memoryview], room: int = 0) -> None:
        """`room` is the bytes that are to come, if that is known."""
        folder = tempfile.gettempdir()
        if room > (free := shutil.disk_usage(folder).free):
            needs = f"it needs {room / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free"
            raise ShiftplugError(f"cannot keep the data in {folder}: {needs}; set TMPDIR, or give a smaller size")
        self._file = tempfile.TemporaryFile(prefix="shiftplug-")  # noqa: SIM115 - it lasts as long as this object
        weakref.finalize(self, self._file.close)
        for piece in pieces:
            try:
                self._file.write(piece)
                self._file.flush()
            except OSError as error:
                raise ShiftplugError(f"cannot keep the data in {folder}: {error.strerror}; set TMPDIR") from None
        self.size = self._file.tell()

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """No map is kept, since its pages would count as the process's memory."""
        if len(buffer) <= _READ_BYTES:
            os.preadv(self._file.fileno(), [buffer], offset)
        else:
            buffer[:] = np.memmap(self._file, np.uint8, "r", offset, len(buffer)).data


class DiskArray:
    """Reads like a tensor that is indexed by a tensor of rows."""

    def __init__(self, pieces: Iterable[Tensor], room: int = 0) -> None:
        first = next(rest := iter(pieces))
        self._bytes = TemporaryBytes((piece.contiguous().numpy().data for piece in chain([first], rest)), room)
        self._row_bytes, self.dtype = first[0].nbytes, first.dtype
        self.shape = torch.Size([self._bytes.size // self._row_bytes, *first.shape[1:]])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Tensor) -> Tensor:
        wanted = torch.where(rows < 0, rows + len(self), rows).numpy()
        if len(wanted) and not 0 <= wanted.min() <= wanted.max() < len(self):
            raise IndexError(f"rows {wanted.min()} to {wanted.max()} are not all among the {len(self)} that there are")
        found = torch.empty(len(wanted), *self.shape[1:], dtype=self.dtype)
        buffer, size = found.numpy().reshape(-1).view(np.uint8).data, self._row_bytes
        runs = np.flatnonzero(np.diff(wanted, prepend=-2) != 1).tolist()  # each is read in one call
        for start, stop in pairwise([*runs, len(wanted)]):
            self._bytes.read_into(buffer[start * size : stop * size], int(wanted[start]) * size)
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as a DataLoader's worker may be sent, gets a file of its own."""
        return DiskArray, ([self[torch.arange(len(self))]],)


def store_rows(pieces: Iterable[Tensor], count: int) -> Tensor | DiskArray:
    """`count` rows, given in pieces: in memory if they are few, or else in a temporary file."""
    first = next(rest := iter(pieces))
    everything, size = chain([first], rest), count * first[0].nbytes
    return torch.cat(list(everything)) if size <= MEMORY_BYTES else DiskArray(everything, size)


def in_pieces(kept: Tensor | DiskArray, rows: Tensor | None = None) -> Iterator[Tensor]:
    """All the rows, or those of `rows`, a few at a time."""
    for some in (torch.arange(len(kept)) if rows is None else rows).split(piece_rows(kept.shape[1:])):
        yield kept[some]
