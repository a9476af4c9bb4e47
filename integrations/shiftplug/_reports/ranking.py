"""The benchmark's table: a row for each method, ranked by its mean gain over `source` and by its worst harm."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shiftplug._reports.columns import MEASURES, Column, Figure, column_of
from shiftplug._reports.comparison import is_regenerated, legend_of, subject_of, title_of
from shiftplug._reports.grids import Grid
from shiftplug._reports.records import ReportFields
from shiftplug._reports.versus_source import compared, is_source, marks

Runs = Mapping[str, Sequence[ReportFields]]  # of one method: by stream, a report for each seed


@dataclass(frozen=True)
class Harm:
    points: float = 0.0  # worse than `source`, in the mean over seeds
    where: str = ""  # the stream and the domain
    mark: str = ""


@dataclass(frozen=True)
class Ranking:
    """Every sequence has an entry for each method, the highest gain first."""

    title: str
    caption: str
    legend: str
    methods: Sequence[str]
    streams: Sequence[Column]
    gain: Column
    harms: Sequence[Harm]
    measures: Sequence[Column]  # on the first stream

    @property
    def gain_ranks(self) -> list[int]:
        return _ranks(-(gain or 0) for gain in self.gain.means)

    @property
    def harm_ranks(self) -> list[int]:
        return _ranks(harm.points for harm in self.harms)

    def grid(self, plus_minus: str) -> Grid:
        columns = [
            ["method", *self.methods],
            *([column.name, *column.cells(plus_minus)] for column in (*self.streams, self.gain)),
            ["gain rank", *map(str, self.gain_ranks)],
            ["worst harm", *(f"{harm.points:.1f}{harm.mark}" for harm in self.harms)],
            ["harm rank", *map(str, self.harm_ranks)],
            *([column.name, *column.cells()] for column in self.measures),
        ]
        return Grid(self.title, columns, 1)

    def records(self) -> list[dict[str, Any]]:
        """Plain numbers, for JSON and CSV."""
        records: list[dict[str, Any]] = [{"method": method} for method in self.methods]
        for index, (record, harm) in enumerate(zip(records, self.harms, strict=True)):
            for column in (*self.streams, self.gain):
                record |= {column.name: column.means[index], f"{column.name} sd": column.deviations[index]}
            record |= {"gain rank": self.gain_ranks[index], "worst harm": harm.points, "worst harm on": harm.where}
            record |= {"worst harm mark": harm.mark, "harm rank": self.harm_ranks[index]}
            record |= {column.name: column.means[index] for column in self.measures}
        return records


def rank(methods: Mapping[str, Runs], streams: Mapping[str, str]) -> Ranking:
    """`methods` include `source`, and all have every stream and seed. `streams` has what to say of each."""
    source = next(runs for runs in methods.values() if is_source(next(iter(runs.values()))[0]))
    gains = {method: _gains(runs, source) for method, runs in methods.items()}
    order = sorted(methods, key=lambda method: -statistics.fmean(gains[method]))
    harms = [_worst_harm(methods[method], source) for method in order]

    def column(name: str, stream: str, figure: Figure, format: str = ".1f") -> Column:
        return column_of([methods[method][stream] for method in order], name, figure, format)

    lead = next(iter(streams))
    first = source[lead][0]
    measures = [column(name, lead, figure, format) for name, figure, format in MEASURES]
    seeds = len(source[lead])
    caption = [
        subject_of(next((runs[0] for runs in source.values() if is_regenerated(runs[0])), first)),
        *(f"{name}: {text}" for name, text in streams.items()),
        "one seed" if seeds == 1 else f"mean and deviation of {seeds} seeds",
        f"the columns after harm rank are of the {lead} stream",
    ]
    gain = Column(
        "gain",
        [statistics.fmean(gains[method]) for method in order],
        [_deviation(gains[method]) for method in order],
        "+z.1f",
    )
    return Ranking(
        title=title_of(first),
        caption="; ".join(caption),
        legend=legend_of(first, (harm.mark for harm in harms)),
        methods=order,
        streams=[column(name, name, lambda report: report.shown(report.mean_error)) for name in streams],
        gain=gain,
        harms=harms,
        measures=[each for each in measures if any(mean is not None for mean in each.means)],
    )


def _gains(runs: Runs, source: Runs) -> list[float]:
    """For each seed, the points better than `source`, in the mean over the streams."""
    by_stream = ([a.mean_error - b.mean_error for a, b in zip(source[name], runs[name], strict=True)] for name in runs)
    return [statistics.fmean(gains) for gains in zip(*by_stream, strict=True)]


def _deviation(gains: Sequence[float]) -> float | None:
    return statistics.stdev(gains) if len(set(gains)) > 1 else None


def _worst_harm(runs: Runs, source: Runs) -> Harm:
    """On any one domain of any stream."""
    harms = [Harm()]
    for stream, reports in runs.items():
        pairs = list(zip(reports, source[stream], strict=True))
        for domain, mark in marks([compared(*pair) for pair in pairs]).items():
            points = statistics.fmean(own.errors[domain] - other.errors[domain] for own, other in pairs)
            harms.append(Harm(round(points, 6), f"{stream}/{domain}", mark))
    return max(harms, key=lambda harm: harm.points)


def _ranks(costs: Iterable[float]) -> list[int]:
    """The lowest is first. Those that print alike share a rank."""
    shown = [round(cost, 1) for cost in costs]
    return [1 + sum(other < own for other in shown) for own in shown]
