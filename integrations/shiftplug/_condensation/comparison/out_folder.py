"""The folder in which a comparison leaves its sets and results."""

import json
from contextlib import suppress
from pathlib import Path

from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import check_writable
from shiftplug._reports.own_files import free_path


def results_path(out: Path) -> Path:
    """It replaces only the results of an earlier comparison."""
    if out.exists() and not out.is_dir():
        raise ShiftplugError(f"out takes a folder, and {out} is a file")
    check_writable(path := free_path(out / "results.json", _is_comparison))
    return path


def _is_comparison(path: Path) -> bool:
    with suppress(OSError, ValueError, LookupError, TypeError):
        results = json.loads(path.read_bytes())
        return results["format"] == "shiftplug.results" and "compare" in results
    return False
