"""The cache of finished work: a file for each item, named by a hash of all that the item depends on."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import cache_folder
from shiftplug._core.fingerprints import key_digest
from shiftplug._core.records import fingerprint

if TYPE_CHECKING:  # `shiftplug report` imports this file, and needs no torch
    from torch import Tensor

T = TypeVar("T")


class Cache(ABC, Generic[T]):
    """Items in the user's `folder`; or else in the cache folder under `name`, where only their owner can read them.

    A key is anything that `json_safe` takes. A subclass says how an item is stored.
    """

    suffix = ".safetensors"

    def __init__(self, name: str, folder: Path | None = None) -> None:
        self.name, self.folder, self.private = name, (folder or cache_folder() / name).expanduser(), folder is None
        self._used: set[Path] = set()
        self._warned = False

    @abstractmethod
    def read(self, path: Path) -> T:
        """Raises a `ShiftplugError` if the file is missing or damaged."""

    @abstractmethod
    def write(self, path: Path, item: T) -> None: ...

    def path(self, key: object) -> Path:
        return self.folder / f"{key_digest(key)}{self.suffix}"

    def is_empty(self) -> bool:
        return not any(self.folder.glob(f"*{self.suffix}"))

    def find(self, key: object) -> T | None:
        """None if the item is missing or damaged."""
        self._used.add(path := self.path(key))
        with suppress(ShiftplugError):
            return self.read(path)
        return None

    def keep(self, key: object, item: T) -> None:
        """A full or read-only disk gives one warning, and the work goes on."""
        self._used.add(path := self.path(key))
        try:
            self.write(path, item)
        except (ShiftplugError, OSError) as error:
            if not self._warned:
                warnings.warn(f"finished work is not cached, so the next run repeats it: {error}", stacklevel=1)
            self._warned = True

    def get(self, key: object, make: Callable[[], T]) -> T:
        """The cached item; or else the result of `make`, which is kept."""
        if (item := self.find(key)) is None:
            self.keep(key, item := make())
        return item

    def close(self) -> None:
        """Delete the items that this object found or kept. A command does so once it has written its results."""
        for path in self._used:
            with suppress(OSError):
                path.unlink()


class TensorCache(Cache[dict[str, "Tensor"]]):
    """Each item is some named tensors, with a checksum."""

    def read(self, path: Path) -> dict[str, "Tensor"]:
        from shiftplug._core.tensor_files import read_tensors

        with read_tensors(path, f"shiftplug.cached-{self.name}", 1, ["sha256"]) as (tensors, fields):
            if _checksum(tensors) != fields["sha256"]:
                raise ShiftplugError("it is damaged")
            return tensors

    def write(self, path: Path, item: dict[str, "Tensor"]) -> None:
        from shiftplug._core.tensor_files import write_tensors

        write_tensors(path, f"shiftplug.cached-{self.name}", 1, item, {"sha256": _checksum(item)}, private=self.private)


def _checksum(tensors: dict[str, "Tensor"]) -> str:
    return fingerprint(tensors[name] for name in sorted(tensors))
