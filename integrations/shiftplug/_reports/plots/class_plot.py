"""Panels of a metric by domain, and by class."""

import numpy as np
from matplotlib.axes import Axes

from shiftplug._core.text import printable
from shiftplug._reports.columns import Column, class_columns, metric_columns
from shiftplug._reports.comparison import Comparison
from shiftplug._reports.grids import class_means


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
