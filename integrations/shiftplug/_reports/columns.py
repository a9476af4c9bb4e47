"""The columns of the paper's table. Every format is written from these."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from shiftplug._reports.comparison import Comparison
from shiftplug._reports.records import ReportFields, all_alike, batch_times, mean_of_known

_TIMES = ("median s", "p99 s", "worst s")
Figure = Callable[[ReportFields], float | None]

MEASURES: list[tuple[str, Figure, str]] = [  # beside the error: each one's name, and its format
    ("ECE", lambda report: report.calibration_error, ".1f"),
    ("NLL", lambda report: report.log_loss, ".2f"),
    ("forgetting", lambda report: report.forgetting, "+z.1f"),
    ("forward", lambda report: report.forward_passes, ".1f"),
    ("backward", lambda report: report.backward_passes, ".1f"),
]


@dataclass(frozen=True)
class Column:
    name: str
    means: Sequence[float | None]  # over seeds, for each row
    deviations: Sequence[float | None]  # their sample deviation; None for one seed, or if all gave the same errors
    format: str = ".1f"
    marks: Sequence[str] = ()  # in a domain's column, for each row: whether it is worse than `source`

    def named(self, name: str) -> Self:
        return replace(self, name=name)

    def cells(self, plus_minus: str | None = None) -> list[str]:
        """With `plus_minus`, each mean is followed by its deviation. Any mark comes last."""
        marks = self.marks or [""] * len(self.means)
        return [
            ("" if mean is None else format(mean, self.format))
            + (f" {plus_minus} {deviation:{self.format.lstrip('+')}}" if plus_minus and deviation is not None else "")
            + mark
            for mean, deviation, mark in zip(self.means, self.deviations, marks, strict=True)
        ]


@dataclass(frozen=True)
class Columns:
    domains: list[Column]
    mean: Column
    rest: list[Column]  # only those that some row has a figure for


def column_of(rows: Sequence[Sequence[ReportFields]], name: str, figure: Figure, format: str = ".1f") -> Column:
    """Each row has a report for each seed."""
    figures = [[value for value in map(figure, reports) if value is not None] for reports in rows]
    deviations = [
        statistics.stdev(values) if len(values) > 1 and not all_alike(reports) else None
        for values, reports in zip(figures, rows, strict=True)
    ]
    return Column(name, list(map(mean_of_known, figures)), deviations, format)


def _column(comparison: Comparison, name: str, figure: Figure, format: str = ".1f") -> Column:
    return column_of([row.reports for row in comparison.rows], name, figure, format)


def mean_of(name: str, columns: Sequence[Column]) -> Column:
    """In each row, over the columns that have a figure."""
    means = [mean_of_known(row) for row in zip(*(column.means for column in columns), strict=True)]
    return Column(name, means, [None] * len(means))


def metric_columns(comparison: Comparison, metric: str) -> list[Column]:
    """The mean, and then each domain."""

    def domain(name: str) -> Column:
        return _column(comparison, name, lambda report: report.metrics[metric][name])

    return [_column(comparison, "mean", lambda report: report.mean_metrics[metric]), *map(domain, comparison.domains)]


def class_columns(comparison: Comparison, metric: str) -> dict[str, list[Column]]:
    """For each class that has any figure, a column for each domain."""

    def column(domain: str, name: str) -> Column:
        return _column(comparison, domain, lambda report: report.class_metrics[metric][domain].get(name))

    domains = [own for row in comparison.rows for run in row.reports for own in run.class_metrics[metric].values()]
    known = {name for own in domains for name, figure in own.items() if figure is not None}
    names = dict.fromkeys(name for own in domains for name in own if name in known)
    return {name: [column(domain, name) for domain in comparison.domains] for name in names}


def clean_columns(comparison: Comparison) -> list[Column]:
    """The figure on the clean images before the stream, and after each domain's last turn; or none."""

    def after(name: str) -> Figure:
        return lambda report: None if (error := dict(report.clean_errors).get(name)) is None else report.shown(error)

    measured = {name for row in comparison.rows for report in row.reports for name, _ in report.clean_errors}
    names = [name for name in dict.fromkeys(["", *comparison.domains, *sorted(measured)]) if name in measured]
    return [_column(comparison, name or "before", after(name)) for name in names]


def columns_of(comparison: Comparison) -> Columns:
    """Of the error, or of the main metric."""
    column = partial(_column, comparison)

    def domain(name: str) -> Column:
        marks = [row.marks.get(name, "") for row in comparison.rows]
        return replace(column(name, lambda report: report.shown(report.errors[name])), marks=marks)

    def of_round(index: int) -> Figure:
        return lambda report: report.shown(report.round_errors[index]) if len(report.round_errors) > 1 else None

    exact = [None] * len(comparison.rows)
    seeds = [len(row.reports) for row in comparison.rows]
    # Over the batches of all seeds together, so that the worst is the worst of any.
    times = [batch_times([each for run in row.reports for each in run.batch_seconds]) for row in comparison.rows]
    rest = [
        Column("gain", [row.gain for row in comparison.rows], exact, "+z.1f"),
        *(column(*measure) for measure in MEASURES),
        column("first round", of_round(0)),
        column("last round", of_round(-1)),
        column("s/batch", lambda report: report.seconds_per_batch, ".3f"),
        *(Column(name, [row[index] for row in times], exact, ".4f") for index, name in enumerate(_TIMES)),
        column("peak MB", lambda report: report.peak_memory_mb, ".0f"),
        column("shifts", lambda report: None if report.shifts is None else len(report.shifts), ".0f"),
        Column("seeds", seeds if max(seeds) > 1 else exact, exact, ".0f"),
    ]
    return Columns(
        [domain(name) for name in comparison.domains],
        column("mean", lambda report: report.shown(report.mean_error)),
        [each for each in rest if any(mean is not None for mean in each.means)],
    )
