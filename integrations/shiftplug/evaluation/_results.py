"""What `evaluate` and `score` return, and the JSON format that holds results."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shiftplug._records import plain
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
