"""What `evaluate` and `score` return, and the JSON format that holds results."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from shiftplug._errors import ShiftplugError, check_version, reason
from shiftplug._records import plain
from shiftplug.evaluation._comparison import compare
from shiftplug.evaluation._score_groups import score_grid
from shiftplug.evaluation._tables import as_text, error_tables, score_table

FORMAT = "shiftplug.results"
VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Report:
    """A method's online error on a stream. Errors are percentages, and each domain counts once in the mean."""

    method: str
    mean_error: float
    errors: dict[str, float]  # by domain, in playing order
    images: dict[str, int]
    seconds: float  # inside the method: reading the images is left out
    provenance: dict[str, Any]
    peak_memory_mb: float | None = None  # of tensors on a CUDA GPU; elsewhere, resident in the whole process
    round_errors: list[float] = field(default_factory=list)  # the mean error of each round
    batch_errors: list[float] = field(default_factory=list, repr=False)
    starts: list[list[Any]] = field(default_factory=list, repr=False)  # each stretch's name and first batch
    shifts: list[int] | None = field(default=None, repr=False)  # the batches at which the method detected one

    @property
    def seconds_per_batch(self) -> float | None:
        return self.seconds / len(self.batch_errors) if self.batch_errors else None

    def __str__(self) -> str:
        return as_text(*error_tables([self]))


@dataclass(frozen=True, kw_only=True)
class Score:
    """The test accuracy, in percent, of fresh networks trained on a condensed set."""

    arch: str
    accuracy: float  # the mean of `accuracies`
    std: float | None  # their sample deviation; None for one network
    accuracies: list[float]
    protocol: dict[str, Any]
    provenance: dict[str, Any]

    def __str__(self) -> str:
        return as_text(score_table([self]))


def results_json(**sections: Sequence[Mapping[str, Any]]) -> str:
    """A results file. Each section is a list, under the name of the command that makes its items."""
    return json.dumps({"format": FORMAT, "version": VERSION, **plain(sections)}, indent=2) + "\n"


def read_results(path: Path) -> tuple[list[Report], list[Score]]:
    """What `evaluate` and `score` left in a results file."""
    try:
        results = json.loads(path.expanduser().read_bytes())
        if results["format"] != FORMAT:
            raise ShiftplugError("it holds something else")
        check_version(results["version"], VERSION)
        reports = TypeAdapter(list[Report]).validate_python(results.get("evaluate", []))
        scores = TypeAdapter(list[Score]).validate_python(results.get("score", []))
        if not (reports or scores):
            raise ShiftplugError("it has none from evaluate or score")
        compare(reports)  # these two read the provenance
        score_grid(scores, None)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ShiftplugError(f"cannot read {path} as results: {reason(error)}") from error
    return reports, scores
