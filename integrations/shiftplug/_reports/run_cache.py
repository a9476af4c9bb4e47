"""The finished runs of a command, so that the same command does not repeat them."""

import warnings
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import cache_folder, write_atomically
from shiftplug._core.fingerprints import key_digest
from shiftplug._reports.results import Report, Score, read_results, results_json


class RunCache:
    """A results file for each run, named by the hash of all that the run depends on."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or cache_folder() / "unfinished"
        self._is_private = folder is None
        self._files: set[Path] = set()

    def is_empty(self) -> bool:
        return not any(self.folder.expanduser().glob("*.json"))

    def find(self, key: object) -> Any:
        """The run's `Report` or `Score`, or None."""
        with suppress(ShiftplugError):  # not there, or damaged: it is run again
            reports, scores = read_results(self._file(key))
            return [*reports, *scores][0]
        return None

    def keep(self, key: object, result: Report | Score) -> None:
        section = "evaluate" if isinstance(result, Report) else "score"
        try:
            write_atomically(
                self._file(key), results_json(**{section: [asdict(result)]}).encode(), private=self._is_private
            )
        except ShiftplugError as error:
            warnings.warn(f"finished runs would be repeated after a stop: {error}", stacklevel=1)

    def close(self) -> None:
        """The command has written its results."""
        for file in self._files:
            with suppress(OSError):
                file.unlink()

    def _file(self, key: object) -> Path:
        file = self.folder / f"{key_digest(key)}.json"
        self._files.add(file)
        return file
