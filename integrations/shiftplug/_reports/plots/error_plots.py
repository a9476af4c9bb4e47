"""Plots of online error, or of a metric: along the stream, and by domain."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from shiftplug._core.errors import printable
from shiftplug._core.files import PathLike
from shiftplug._reports.columns import Column, class_columns, metric_columns
from shiftplug._reports.comparison import Comparison, Row
from shiftplug._reports.grids import class_means
from shiftplug._reports.plots.pictures import draw_images, save_figure, wrap_caption
from shiftplug._reports.records import ReportFields, mean_of_known

# Panels of a metric by domain, and by class.


def bar_panels(comparison: Comparison) -> list[tuple[str, list[Column]]]:
    """Each panel's measure and its groups of bars: the first two metrics by domain, and the first by class."""
    panels = [(f"{name} (%)", metric_columns(comparison, name)) for name in comparison.metrics[:2]]
    for name in list(comparison.rows[0].reports[0].class_metrics)[:1]:
        panels.append((f"{name} (%), mean over domains", class_means(class_columns(comparison, name))))
    return panels


def draw_bars(axes: Axes, comparison: Comparison, measure: str, groups: list[Column]) -> None:
    places, width = np.arange(len(groups)), 0.8 / len(comparison.rows)
    handles = []
    for index in range(len(comparison.rows)):
        heights = np.array([group.means[index] for group in groups], dtype=float)  # None becomes NaN, and has no bar
        handles.append(axes.bar(places - 0.4 + (index + 0.5) * width, heights, width))
        if len(groups) * len(comparison.rows) <= 36:
            axes.bar_label(handles[-1], fmt="%.1f", fontsize=7)
    axes.set_xticks(places, [printable(group.name) for group in groups], parse_math=False, fontsize=8)
    for label in axes.get_xticklabels() if len(groups) > 8 else ():
        label.set(rotation=-60, horizontalalignment="left", rotation_mode="anchor")
    axes.set(ylabel=measure, xlim=(-0.6, len(groups) - 0.4))
    axes.spines[["top", "right"]].set_visible(False)
    labels = [printable(row.label) for row in comparison.rows]
    for text in axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False).get_texts():
        text.set(parse_math=False, fontsize=8)


_POINTS = 200  # on a line; a longer stream's batches are averaged in groups
_MOST_NAMES = 45  # along a stream


def save_error_plot(comparisons: Sequence[Comparison], path: PathLike) -> None:
    """A panel for each way that a stream was cut into batches; and then any metrics by domain and by class."""
    panels: dict[tuple[int, str], tuple[str, list[Row]]] = {}
    for index, comparison in enumerate(comparisons):
        for row in comparison.rows:
            if (first := row.reports[0]).batch_errors:
                key = index, repr([first.starts, len(first.batch_errors)])
                panels.setdefault(key, (comparison.caption, []))[1].append(row)
    bars = [(comparison, *panel) for comparison in comparisons for panel in bar_panels(comparison)]
    count = max(len(panels) + len(bars), 1)
    figure = Figure(figsize=(12, (3.2 if bars else 4) * count), layout="constrained")
    for place, (caption, rows) in enumerate(panels.values(), start=1):
        axes = figure.add_subplot(count, 1, place)
        axes.set_title(wrap_caption(caption, 9), fontsize=9, parse_math=False)
        _draw_errors(axes, rows)
    for place, (comparison, measure, groups) in enumerate(bars, start=len(panels) + 1):
        axes = figure.add_subplot(count, 1, place)
        if len(comparisons) > 1:
            axes.set_title(wrap_caption(comparison.caption, 9), fontsize=9, parse_math=False)
        draw_bars(axes, comparison, measure, groups)
    save_figure(figure, path)


def _draw_errors(axes: Axes, rows: Sequence[Row]) -> None:
    """A line is the mean over the seeds that play the domains in one order. The marks are the first seed's shifts."""
    total, starts = len(rows[0].reports[0].batch_errors), rows[0].reports[0].starts
    groups = np.array_split(np.arange(total), min(total, _POINTS))
    places = [group.mean() + 0.5 for group in groups]
    handles, labels = [], []
    # Earlier lines are wider, so that one still shows where a later one covers it exactly.
    for row, width in zip(rows, np.linspace(1, min(len(rows), 3), len(rows))[::-1], strict=True):
        runs = [
            report.batch_errors
            for report in row.reports
            if (len(report.batch_errors), report.starts) == (total, starts)
        ]
        errors = [mean_of_known(run[batch] for run in runs for batch in group) for group in groups]
        heights = [math.nan if error is None else row.reports[0].shown(error) for error in errors]
        (line,) = axes.plot(
            places, heights, linewidth=width, marker="." if total < 20 else "", markersize=4 + 2 * width
        )
        handles.append(line)
        labels.append(printable(row.label))
        if shifts := row.reports[0].shifts:
            at = np.add(shifts, 0.5)
            handles += axes.plot(at, np.interp(at, places, heights), "v", color=line.get_color(), markersize=7)
            labels.append("a shift that it detected")
    named = [next(same) for _, same in groupby(starts, key=lambda start: start[0])]
    named = named[:: math.ceil(len(named) / _MOST_NAMES)]
    axes.set_xticks(
        [batch for _, batch in named], [printable(name) for name, _ in named], rotation=-30, parse_math=False
    )
    for label in axes.get_xticklabels():
        label.set(horizontalalignment="left", fontsize=8)
    axes.grid(axis="x", color="0.85")
    first = rows[0].reports[0]
    measure = f"{first.measure} of each batch" if first.metrics else "online error"
    axes.set(xlim=(0, total), ylabel=f"{measure} (%)", xlabel=f"{total} batches")
    axes.spines[["top", "right"]].set_visible(False)
    for text in axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False).get_texts():
        text.set(parse_math=False, fontsize=8)


def save_stream_picture(
    reports: Sequence[ReportFields], samples: Mapping[str, Tensor], path: PathLike, subject: str
) -> None:
    """A few images of each domain, above each method's error on it."""
    figure = Figure(figsize=(2.2 * len(samples), 4.2), layout="constrained")
    grid = figure.add_gridspec(2, len(samples), height_ratios=(1, 4))
    for column, (name, images) in enumerate(samples.items()):
        draw_images(figure.add_subplot(grid[0, column]), images, printable(name), across=True)
    axes = figure.add_subplot(grid[1, :])
    width = 0.8 / len(reports)
    for index, report in enumerate(reports):
        places = [column - 0.4 + (index + 0.5) * width for column in range(len(samples))]
        bars = axes.bar(places, list(report.errors.values()), width, label=f"{report.method}: {report.mean_error:.1f}")
        axes.bar_label(bars, fmt="%.1f", fontsize=8)
    axes.set(ylabel="online error (%)", xticks=[], xlim=(-0.5, len(samples) - 0.5))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(title="mean error", loc="outside right center", frameon=False)
    save_figure(figure, path, subject)
