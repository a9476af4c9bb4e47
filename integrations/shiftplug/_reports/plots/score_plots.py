"""Pictures of condensation: a set's images, a run's loss, and accuracy against images per class."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from shiftplug._core.errors import printable
from shiftplug._core.files import PathLike
from shiftplug._core.paths import short_path
from shiftplug._core.plugins.legacy import with_declarations
from shiftplug._core.provenance import FULL_DATA, SetRecord
from shiftplug._reports.plots.pictures import draw_images, save_figure
from shiftplug._reports.records import ScoreFields
from shiftplug._reports.score_groups import ScoreRow, score_rows, training_of

_MOST_CLASSES, _MOST_IMAGES = 100, 10  # on a contact sheet


def save_loss_plot(made: SetRecord, path: PathLike) -> None:
    losses = made["loss"]
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.add_subplot()
    ends = np.linspace(0, with_declarations(made)["loss_iterations"], len(losses) + 1)[1:]
    axes.plot(ends, losses, linewidth=1, marker="." if len(losses) < 50 else "")
    axes.set(xlabel="iteration", ylabel="matching loss, mean over classes")
    title = f"{made['provider']} on {short_path(made['data']['source'])}, ipc {made['ipc']}"
    axes.set_title(printable(title), fontsize=9, parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    save_figure(figure, path)


def save_accuracy_plot(scores: Sequence[ScoreFields], path: PathLike) -> None:
    """A panel for each test set, network and kind of training. Bars are one deviation."""
    panels: dict[tuple[str, str], list[ScoreRow]] = {}
    for row in score_rows(scores):
        training = "" if training_of(row.score) == "scratch" else f", {training_of(row.score)}"
        panels.setdefault((row.data, f"{short_path(row.network)}{training}"), []).append(row)
    figure = Figure(figsize=(9, 3.8 * len(panels)), layout="constrained")
    for place, ((data, network), rows) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(len(panels), 1, place)
        axes.set_title(printable(f"{short_path(data)}, {network}"), fontsize=9, parse_math=False)
        _draw_accuracies(axes, rows)
    save_figure(figure, path)


def _ipc(row: ScoreRow) -> float:
    return row.made.get("ipc") or row.made["images"] / row.made.get("classes", 1) / (4 if row.made.get("packed") else 1)


def _draw_accuracies(axes: Axes, rows: Sequence[ScoreRow]) -> None:
    lines: dict[str, list[ScoreRow]] = {}
    for row in sorted(rows, key=_ipc):
        lines.setdefault(printable(f"{row.label} ({row.protocol})"), []).append(row)
    handles: list[Any] = []
    ticks: set[float] = set()
    for line in lines.values():
        if line[0].made.get("provider") == FULL_DATA:
            handles.append(axes.axhline(line[0].score.accuracy, color="0.3", linestyle="--", linewidth=1))
        else:
            places, heights = [_ipc(row) for row in line], [row.score.accuracy for row in line]
            bars = [row.score.std or 0 for row in line]
            handles.append(axes.errorbar(places, heights, bars, marker="o", markersize=4, capsize=2))
            ticks.update(places)
    finish_ipc_axes(axes, sorted(ticks), handles, list(lines))


def finish_ipc_axes(axes: Axes, ticks: Sequence[float], handles: Sequence[Any], names: Sequence[str]) -> None:
    """Label a plot of accuracy against images per class, and put its legend beside it."""
    axes.set(xscale="log", xlabel="images a class", ylabel="test accuracy (%)")
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    for text in axes.legend(handles, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False).get_texts():
        text.set(parse_math=False, fontsize=8)


def save_contact_sheet(
    images: Tensor,
    labels: Tensor,
    classes: Sequence[str],
    provider: str,
    slots: int | None,
    path: PathLike,
    subject: str,
) -> None:
    """A column of images under each class's name. `slots` is their number in a packed set."""
    present, counts = labels.unique(return_counts=True)
    shown, depth = present[:_MOST_CLASSES].tolist(), min(int(counts.max()), _MOST_IMAGES)
    columns = min(len(shown), 10)
    rows = math.ceil(len(shown) / columns)
    figure = Figure(figsize=(max(columns, 4), rows * (0.9 * depth + 0.3) + 0.4), layout="constrained")
    drawn = 0
    for place, label in enumerate(shown):
        own, name = images[labels == label][:depth], printable(classes[label])
        draw_images(figure.add_subplot(rows, columns, place + 1), own, name if len(name) < 15 else f"{name[:12]}...")
        drawn += len(own)
    part = "" if drawn == len(images) else f"{drawn} of "
    packing = "" if slots is None else f", packed in {slots} slots"
    figure.suptitle(f"{printable(provider)}: {part}{len(images)} images{packing}", parse_math=False)
    save_figure(figure, path, subject)
