"""The finished runs of a command, so that the same command does not repeat them."""

import functools
import hashlib
import inspect
import json
import sys
import warnings
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import nn

from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import cache_folder, write_atomically
from shiftplug._core.records import json_safe
from shiftplug._reports.results import Report, Score, read_results, results_json


def code_fingerprint(module: nn.Module) -> dict[str, str]:
    """Its layers, and a hash of each file that defines one, so that a run is repeated once its code is edited."""
    found = {"layers": str(module)}
    for kind in {type(layer) for layer in module.modules()}:
        with suppress(TypeError, OSError):  # it has no file
            found[inspect.getfile(kind)] = hashlib.sha256(Path(inspect.getfile(kind)).read_bytes()).hexdigest()
    return found


@functools.cache  # an edit does not reach the code that this process has loaded
def package_fingerprint(module: str) -> str:
    """A hash of the Python files of the package that holds `module`, since a method's work may lie in any of them."""
    package = sys.modules.get(module.partition(".")[0])
    digest = hashlib.sha256()
    for folder in getattr(package, "__path__", ()) if getattr(package, "__file__", None) else ():
        for file in sorted(Path(folder).rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def key_digest(key: object) -> str:
    return hashlib.sha256(json.dumps(json_safe(key), sort_keys=True).encode()).hexdigest()


class RunCache:
    """A results file for each run, named by the hash of all that the run depends on."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or cache_folder() / "unfinished"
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
            write_atomically(self._file(key), results_json(**{section: [asdict(result)]}).encode())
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
