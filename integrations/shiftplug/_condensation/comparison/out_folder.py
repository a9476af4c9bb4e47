"""The folder in which a comparison leaves its sets and results."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from shiftplug._core.errors import ShiftplugError
from shiftplug._core.fingerprints import key_digest
from shiftplug._reports.own_files import free_path
from shiftplug._reports.results import Score, read_results


def results_path(out: Path, scores: Sequence[Score]) -> Path:
    """It replaces only results that `scores` have all of."""

    def is_repeated(path: Path) -> bool:
        with suppress(ShiftplugError, KeyError):
            reports, earlier = read_results(path)
            return not reports and _measured(earlier) <= _measured(scores)
        return False

    return free_path(out / "results.json", is_repeated)


def _measured(scores: Sequence[Score]) -> set[str]:
    parts = ("set", "data", "backbone")
    return {
        key_digest([each.protocol, each.accuracies, [each.provenance[part]["sha256"] for part in parts]])
        for each in scores
    }
