"""The tables of `evaluate` and `benchmark`: a row for each method, and a column for each domain or stream."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import cast

from shiftplug._reports.comparison import Comparison, compare, is_regenerated, legend_of, subject_of, title_of
from shiftplug._reports.records import ReportFields, all_alike, batch_times, mean_of_known
from shiftplug._reports.table import WRITERS, Cell, Column, Table, as_csv, select
from shiftplug._reports.versus_source import compared, is_source, marks

Figure = Callable[[ReportFields], float | None]
Measure = Callable[[Sequence[ReportFields]], float | None]  # of one row
Rows = Sequence[Sequence[ReportFields]]  # for each row of a table, a report for each seed

Runs = Mapping[str, Sequence[ReportFields]]  # of one method: by stream, a report for each seed


def _mean(figure: Figure) -> Measure:
    return lambda reports: mean_of_known(map(figure, reports))


def _of_round(index: int) -> Measure:
    return _mean(lambda report: report.shown(report.round_errors[index]) if len(report.round_errors) > 1 else None)


def _batch_time(index: int) -> Measure:
    """Over the batches of all seeds together, so that the worst is the worst of any."""
    return lambda reports: batch_times([each for report in reports for each in report.batch_seconds])[index]


MEASURES: dict[str, tuple[Measure, str]] = {  # each with its format
    "ECE": (_mean(lambda report: report.calibration_error), ".1f"),
    "NLL": (_mean(lambda report: report.log_loss), ".2f"),
    "forgetting": (_mean(lambda report: report.forgetting), "+z.1f"),
    "forward": (_mean(lambda report: report.forward_passes), ".1f"),
    "backward": (_mean(lambda report: report.backward_passes), ".1f"),
}
_ALL_MEASURES = MEASURES | {  # a ranking has only those above
    "first round": (_of_round(0), ".1f"),
    "last round": (_of_round(-1), ".1f"),
    "s/batch": (_mean(lambda run: run.seconds / len(run.batch_errors) if run.batch_errors else None), ".3f"),
    "median s": (_batch_time(0), ".4f"),
    "p99 s": (_batch_time(1), ".4f"),
    "worst s": (_batch_time(2), ".4f"),
    "peak MB": (_mean(lambda report: report.peak_memory_mb), ".0f"),
    "shifts": (_mean(lambda report: None if report.shifts is None else len(report.shifts)), ".0f"),
}
ERROR_COLUMNS = ("method", "mean", "domains", "gain", "rank", *_ALL_MEASURES, "seeds")
_DEFAULT = ("gain", "forgetting", "first round", "last round", "s/batch", "seeds")  # after the mean and the domains
_RANKED = ("streams", "gain", "gain rank", "worst harm", "harm rank")
RANKING_COLUMNS = ("method", *_RANKED, "worst harm on", *MEASURES)
_MOST_CLASSES = 20  # across a table: Cityscapes' 19 fit


def over_seeds(rows: Rows, name: str, figure: Figure, group: str = "") -> Column:
    """The mean of `figure` in each row. It has no standard deviation if all the seeds gave the same errors."""
    figures = [[value for value in map(figure, reports) if value is not None] for reports in rows]
    stds = [
        statistics.stdev(values) if len(values) > 1 and not all_alike(reports) else None
        for values, reports in zip(figures, rows, strict=True)
    ]
    return Column(name, list(map(mean_of_known, figures)), ".1f", stds, group=group)


def measure_columns(rows: Rows, measures: dict[str, tuple[Measure, str]]) -> list[Column]:
    return [Column(name, list(map(measure, rows)), spec) for name, (measure, spec) in measures.items()]


def _by_domain(comparison: Comparison, figure: Callable[[str, ReportFields], float | None]) -> list[Column]:
    return [over_seeds(comparison.reports, name, partial(figure, name), "domains") for name in comparison.domains]


def _mean_of(name: str, columns: Sequence[Column]) -> Column:
    return Column(name, list(map(mean_of_known, zip(*(column.values for column in columns), strict=True))), ".1f")


def main_columns(comparison: Comparison) -> list[Column]:
    """All that `--columns` can choose. The mean and the domains are of the error, or of the main metric."""
    rows, seeds = comparison.reports, list(map(len, comparison.reports))
    domains = _by_domain(comparison, lambda name, report: report.shown(report.errors[name]))
    ranked = partial(_ranked, rivals=comparison.rivals, highest=bool(comparison.metrics))
    return [
        *(ranked(replace(each, marks=[row.marks.get(each.name, "") for row in comparison.rows])) for each in domains),
        mean := ranked(over_seeds(rows, "mean", lambda report: report.shown(report.mean_error))),
        Column("gain", [row.gain for row in comparison.rows], "+z.1f"),
        Column("rank", mean.ranks, "d"),
        *measure_columns(rows, _ALL_MEASURES),
        Column("seeds", seeds if max(seeds) > 1 else [None] * len(seeds), "d"),
    ]


def metric_columns(comparison: Comparison, metric: str) -> list[Column]:
    """The mean, and then each domain."""
    mean = over_seeds(comparison.reports, "mean", lambda report: report.mean_metrics[metric])
    return [mean, *_by_domain(comparison, lambda name, report: report.metrics[metric][name])]


def _class_columns(comparison: Comparison, metric: str) -> dict[str, list[Column]]:
    """For each class that has any figure, a column for each domain."""

    def columns(name: str) -> list[Column]:
        return _by_domain(comparison, lambda domain, report: report.class_metrics[metric][domain].get(name))

    domains = [own for row in comparison.reports for report in row for own in report.class_metrics[metric].values()]
    found = {name: columns(name) for name in dict.fromkeys(chain(*domains))}
    return {name: own for name, own in found.items() if not all(column.is_empty for column in own)}


def class_means(comparison: Comparison, metric: str) -> list[Column]:
    """For each class, the mean over the domains that have a figure."""
    return [_mean_of(name, domains) for name, domains in _class_columns(comparison, metric).items()]


def _clean_columns(comparison: Comparison) -> list[Column]:
    """The figure on the clean images before the stream, and after each domain's last turn; or none."""

    def after(name: str) -> Figure:
        return lambda report: None if (error := dict(report.clean_errors).get(name)) is None else report.shown(error)

    measured = {name for row in comparison.reports for report in row for name, _ in report.clean_errors}
    names = [name for name in dict.fromkeys(["", *comparison.domains, *sorted(measured)]) if name in measured]
    return [replace(over_seeds(comparison.reports, name or "before", after(name)), stds=()) for name in names]


def error_tables(reports: Sequence[ReportFields], columns: Sequence[str] = (), *, paper: bool = False) -> list[Table]:
    """For each model and stream, the main table; then any of the clean error, the other metrics and the classes.

    For a `paper`, the mean follows the domains, each table has the caption, and a class has a figure for each domain.
    """
    tables = []
    for comparison in compare(reports):
        default = ["domains", "mean", *_DEFAULT] if paper else ["mean", "domains", *_DEFAULT]
        chosen = select(main_columns(comparison), columns, default)
        chosen = [replace(each, stds=()) if each.group == "domains" else each for each in chosen]
        main = Table(title_of(comparison.first), [_methods(comparison)], chosen, comparison.caption, comparison.legend)
        for each in (main, *_further_tables(comparison, each_domain=paper)):
            if paper:
                each = replace(each, caption=comparison.caption)
            elif is_regenerated(comparison.first):
                each = replace(each, title=f"{each.title}, regenerated")
            tables.append(each)
    return tables


def _methods(comparison: Comparison, times: int = 1) -> Column:
    return Column("method", [row.label for row in comparison.rows] * times)


def _further_tables(comparison: Comparison, *, each_domain: bool) -> Iterator[Table]:
    if clean := _clean_columns(comparison):
        yield Table(f"Clean {comparison.first.measure} (%) after each domain", [_methods(comparison)], clean)
    others = {metric: metric_columns(comparison, metric) for metric in comparison.metrics[1:]}
    yield from _stacked(comparison, "Other metrics (%)", "metric", others)
    if each_domain:
        for metric in comparison.first.class_metrics:
            classes = _class_columns(comparison, metric)
            domains = {
                domain: [replace(own[index], name=name) for name, own in classes.items()]
                for index, domain in enumerate(comparison.domains)
            }
            yield from _stacked(comparison, f"{metric} by class (%)", "domain", domains)
    else:
        title = "By class (%)" + (", mean over domains" if len(comparison.domains) > 1 else "")
        means = {metric: class_means(comparison, metric) for metric in comparison.first.class_metrics}
        yield from _stacked(comparison, title, "metric", means)


def _stacked(comparison: Comparison, title: str, heading: str, blocks: dict[str, list[Column]]) -> Iterator[Table]:
    """Blocks of the same columns, one below another. Each block has a row for each method."""
    labels = [Column(heading, [name for name in blocks for _ in comparison.rows]), _methods(comparison, len(blocks))]
    columns = [
        Column(same[0].name, ["-" if value is None else value for column in same for value in column.values], ".1f")
        for same in zip(*blocks.values(), strict=True)
    ]
    for start in range(0, len(columns), _MOST_CLASSES):
        yield Table(f"{title}, continued" if start else title, labels, columns[start : start + _MOST_CLASSES])


def error_csv(reports: Sequence[ReportFields], columns: Sequence[str] = ()) -> str:
    """One table for everything. Standard deviations and marks have their own columns."""
    comparisons = compare(reports)
    is_dense = any(comparison.metrics for comparison in comparisons)
    # A key starts with its place in the header. That also lets a domain be called "mean".
    records: list[dict[tuple[int, str], Cell]] = []
    for comparison in comparisons:
        for metric, of_class, own in _csv_blocks(comparison):
            for index, row in enumerate(comparison.rows):
                record: dict[tuple[int, str], Cell] = {(0, "method"): row.label, (4, "setting"): comparison.caption}
                if is_dense:
                    record |= {(0, "metric"): metric, (0, "class"): of_class}
                for column in select(own, columns):
                    if (value := column.values[index]) is not None:
                        record[1 if column.group == "domains" else 2, column.name] = value
                    if column.stds and (std := column.stds[index]) is not None:
                        record[3, f"{column.name} sd"] = std
                    if column.marks and row.marks:
                        record[5, f"{column.name} vs source"] = column.marks[index]
                        if column.marks[index]:
                            record[6, "legend"] = comparison.legend
                records.append(record)
    header = sorted(dict.fromkeys(key for record in records for key in record), key=lambda key: key[0])
    return as_csv([name for _, name in header], (map(record.get, header) for record in records))


def _csv_blocks(comparison: Comparison) -> Iterator[tuple[str, str, list[Column]]]:
    """Each metric's name, any class that it is of, and its columns."""
    main, *others = comparison.metrics or ["error"]
    clean = [
        replace(each, name=f"clean after {each.name}" if index else "clean before", group="forgetting")
        for index, each in enumerate(_clean_columns(comparison))
    ]
    yield main, "", [*main_columns(comparison), *clean]
    for metric in others:
        yield metric, "", metric_columns(comparison, metric)
    for metric in comparison.first.class_metrics:
        for name, domains in _class_columns(comparison, metric).items():
            yield metric, name, [*domains, _mean_of("mean", domains)]


@dataclass(frozen=True)
class Ranking(Table):
    """The benchmark's table, with every column. Methods are ranked by mean gain over `source`, and by worst harm."""

    first_stream: str = ""

    def _showing(self, columns: Sequence[Column]) -> Table:
        measures = ", ".join(column.name for column in columns if column.name in MEASURES)
        note = f"; {measures}: of the {self.first_stream} stream" if measures else ""
        return replace(self, columns=columns, caption=self.caption + note)

    def tables(self, columns: Sequence[str] = ()) -> list[Table]:
        """For the terminal."""
        return [self._showing(select(self.columns, columns, (*_RANKED, "worst harm on")))]

    def export(self, kind: str, columns: Sequence[str] = ()) -> str:
        """As "csv", "markdown" or "latex"."""
        if kind != "csv":
            return WRITERS[kind](self._showing(select(self.columns, columns, _RANKED)))
        shown = self._showing(select(self.columns, columns) if columns else self.columns)
        records = shown.records()
        return as_csv([*records[0], "setting"], ([*record.values(), shown.caption] for record in records))


def rank(methods: Mapping[str, Runs], streams: Mapping[str, str]) -> Ranking:
    """`methods` include `source`, and all have every stream and seed. `streams` has a description of each."""
    source = next(runs for runs in methods.values() if is_source(next(iter(runs.values()))[0]))
    uses_labels = {method: "labels" in next(iter(runs.values()))[0].provenance for method, runs in methods.items()}
    order = sorted(methods, key=lambda each: (uses_labels[each], -statistics.fmean(_gains(methods[each], source))))
    ranked = len(order) - sum(uses_labels.values())
    gains = [_gains(methods[method], source) for method in order]
    harms, harm_places, harm_marks = zip(*(_worst_harm(methods[method], source) for method in order), strict=True)
    rows = {stream: [methods[method][stream] for method in order] for stream in streams}
    lead = next(iter(streams))
    first, seeds = source[lead][0], len(source[lead])
    means = (over_seeds(rows[name], name, lambda report: report.shown(report.mean_error), "streams") for name in rows)
    stds = [statistics.stdev(each) if len(set(each)) > 1 else None for each in gains]
    columns = [
        *(_ranked(each, [range(ranked)], highest=bool(first.metrics)) for each in means),
        gain := _ranked(Column("gain", list(map(statistics.fmean, gains)), "+z.1f", stds), [range(ranked)], True),
        Column("gain rank", gain.ranks, "d"),
        harm := Column("worst harm", harms, ".1f", marks=harm_marks),
        Column("worst harm on", harm_places),
        Column("harm rank", _ranked(harm, [range(ranked)], highest=False).ranks, "d"),
        *(each for each in measure_columns(rows[lead], MEASURES) if not each.is_empty),
    ]
    caption = [
        subject_of(next((runs[0] for runs in source.values() if is_regenerated(runs[0])), first)),
        *(f"{name}: {text}" for name, text in streams.items()),
        "one seed" if seeds == 1 else f"mean and standard deviation of {seeds} seeds",
        *["methods that use labels come last, and are not ranked"] * (ranked < len(order)),
    ]
    legend = legend_of(first, harm_marks)
    return Ranking(title_of(first), [Column("method", order)], columns, "; ".join(caption), legend, lead)


def _gains(runs: Runs, source: Runs) -> list[float]:
    """For each seed, the points better than `source`, in the mean over the streams."""
    by_stream = ([a.mean_error - b.mean_error for a, b in zip(source[name], runs[name], strict=True)] for name in runs)
    return [statistics.fmean(gains) for gains in zip(*by_stream, strict=True)]


def _worst_harm(runs: Runs, source: Runs) -> tuple[float, str, str]:
    """The most points lost to `source` on any one domain, in the mean over seeds; where that is; and its mark."""
    harms = [(0.0, "", "")]
    for stream, reports in runs.items():
        pairs = list(zip(reports, source[stream], strict=True))
        for domain, mark in marks([compared(*pair) for pair in pairs]).items():
            points = statistics.fmean(own.errors[domain] - other.errors[domain] for own, other in pairs)
            harms.append((round(points, 6), f"{stream}/{domain}", mark))
    return max(harms, key=lambda harm: harm[0])


def _ranked(column: Column, rivals: Sequence[Sequence[int]], highest: bool) -> Column:
    """With each row's rank in its group of `rivals`. Figures that print alike share a rank."""
    costs = [round(cast(float, value), 1) * (-1 if highest else 1) for value in column.values]
    ranks = {row: 1 + sum(costs[other] < costs[row] for other in group) for group in rivals for row in group}
    return replace(column, ranks=list(map(ranks.get, range(len(costs)))))
