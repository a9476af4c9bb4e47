"""The sets of a comparison as files, so that an interrupted one goes on from those that it has made."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from shiftplug._condensation.checkpoints import claimed_checkpoint
from shiftplug._condensation.command import save_with_contact_sheet
from shiftplug._condensation.sets.condensed import CondensedSet, write_set
from shiftplug._condensation.sets.paths import checkpoint_path
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import cache_folder, check_writable
from shiftplug._core.fingerprints import key_digest

Making = Callable[[Path | None], AbstractContextManager[CondensedSet]]  # is given a checkpoint's path


class KeptSets:
    """In the user's folder `out`; or else in the cache, until the comparison is over.

    A file's name ends in a hash of all that made the set, so another run's sets are neither used nor replaced.
    """

    def __init__(self, out: Path | None, room: int) -> None:
        self.out, self._files = out, set[Path]()
        self.folder: Path | None = out or cache_folder() / "unfinished"
        try:
            check_writable(self.folder / "set.safetensors", room)
        except ShiftplugError as error:
            if out is not None:
                raise
            self.folder = None
            warnings.warn(f"finished sets would be made again after a stop: {error}", stacklevel=1)

    def file(self, name: str, identity: object) -> Path | None:
        return None if self.folder is None else self.folder / f"{name}-{key_digest(identity)[:12]}.safetensors"

    def get(self, file: Path | None, making: Making, *, sheet: bool) -> CondensedSet:
        """The set in `file`. If it is not there, or is damaged, it is made. A `sheet` is drawn only in `out`."""
        if file is None:
            with making(None) as small:
                return small
        self._files.add(file)
        with suppress(ShiftplugError):
            return self._named(CondensedSet.load(file), file)
        with claimed_checkpoint(checkpoint_path(file)), making(checkpoint_path(file)) as small:
            if self.out and sheet:
                save_with_contact_sheet(small, file)
            else:
                write_set(small, file, private=not self.out)
        return self._named(small, file)

    def _named(self, small: CondensedSet, file: Path) -> CondensedSet:
        if self.out:
            small.provenance["file"] = str(file)
        return small

    def close(self) -> None:
        """The results have been written."""
        for file in () if self.out else self._files:
            with suppress(OSError):
                file.unlink()
