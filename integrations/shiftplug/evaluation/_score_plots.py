"""Plots of condensation: a run's loss, and accuracy against the images a class."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from shiftplug._files import PathLike
from shiftplug.data._condensed import CondensedSet
from shiftplug.evaluation._pictures import save_figure
from shiftplug.evaluation._results import Score
from shiftplug.evaluation._score_groups import ScoreRow, score_rows


def save_loss_plot(small: CondensedSet, path: PathLike) -> None:
    made, losses = small.provenance, small.provenance["loss"]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot()
    ends = np.linspace(0, made["options"].get("iterations", len(losses)), len(losses) + 1)[1:]
    axes.plot(ends, losses, linewidth=1, marker="." if len(losses) < 50 else "")
    axes.set(xlabel="iteration", ylabel="matching loss, mean over classes")
    axes.set_title(f"{made['provider']} on {made['data']['source']}, ipc {made['ipc']}", fontsize=9, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    save_figure(figure, path)


def save_accuracy_plot(scores: Sequence[Score], path: PathLike) -> None:
    """A panel for each test set and architecture. Bars are one deviation."""
    panels: dict[str, list[ScoreRow]] = {}
    for row in score_rows(scores):
        panels.setdefault(f"{row.data}, {row.score.arch}", []).append(row)
    figure = Figure(figsize=(9, 3.8 * len(panels)), layout="constrained")
    for place, (title, rows) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(len(panels), 1, place)
        axes.set_title(title, fontsize=9, parse_math=False)
        _draw_accuracies(axes, rows)
    save_figure(figure, path)


def _ipc(row: ScoreRow) -> float:
    return row.made.get("ipc") or row.made["images"] / row.made.get("classes", 1) / (4 if row.made.get("packed") else 1)


def _draw_accuracies(axes: Axes, rows: Sequence[ScoreRow]) -> None:
    lines: dict[str, list[ScoreRow]] = {}
    for row in sorted(rows, key=_ipc):
        lines.setdefault(f"{row.label} ({row.protocol})", []).append(row)
    handles: list[Any] = []
    ticks: set[float] = set()
    for line in lines.values():
        if line[0].made.get("provider") == "whole":
            handles.append(axes.axhline(line[0].score.accuracy, color="0.3", linestyle="--", linewidth=1))
        else:
            places, heights = [_ipc(row) for row in line], [row.score.accuracy for row in line]
            bars = [row.score.std or 0 for row in line]
            handles.append(axes.errorbar(places, heights, bars, marker="o", markersize=4, capsize=2))
            ticks.update(places)
    axes.set(xscale="log", xlabel="images a class", ylabel="test accuracy (%)")
    axes.set_xticks(sorted(ticks), [f"{tick:g}" for tick in sorted(ticks)])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    for text in axes.legend(handles, list(lines), loc="upper left", bbox_to_anchor=(1, 1), frameon=False).get_texts():
        text.set(parse_math=False, fontsize=8)
