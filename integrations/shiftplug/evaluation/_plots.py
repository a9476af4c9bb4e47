"""Plots of a run: the error along the stream, and what a prompt does to an image."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from shiftplug._files import PathLike
from shiftplug._method import Method
from shiftplug.evaluation._comparison import Comparison, Row
from shiftplug.evaluation._pictures import draw_images, save_figure

_POINTS = 200  # on a line; a longer stream's batches are averaged in groups
_MOST_NAMES = 45  # along a stream
_MOST_DOMAINS, _ACROSS = 16, 8  # in a picture of prompts


def save_error_plot(comparisons: Sequence[Comparison], path: PathLike) -> None:
    """A panel for each way that a stream was cut into batches."""
    panels: dict[tuple[int, str], tuple[str, list[Row]]] = {}
    for index, comparison in enumerate(comparisons):
        for row in comparison.rows:
            if (first := row.reports[0]).batch_errors:
                key = index, repr([first.starts, len(first.batch_errors)])
                panels.setdefault(key, (comparison.caption, []))[1].append(row)
    figure = Figure(figsize=(12, 4 * max(len(panels), 1)), layout="constrained")
    for place, (caption, rows) in enumerate(panels.values(), start=1):
        axes = figure.add_subplot(len(panels), 1, place)
        axes.set_title(_wrapped(caption, 9), fontsize=9, parse_math=False)
        _draw_errors(axes, rows)
    save_figure(figure, path)


def _wrapped(caption: str, inches: float) -> str:
    return textwrap.fill(caption, int(14 * inches), break_on_hyphens=False)  # letters of 9 points


def _draw_errors(axes: Axes, rows: Sequence[Row]) -> None:
    """A line is the mean over seeds. The marks are the shifts that the first seed detected."""
    total, starts = len(rows[0].reports[0].batch_errors), rows[0].reports[0].starts
    groups = np.array_split(np.arange(total), min(total, _POINTS))
    places = [group.mean() + 0.5 for group in groups]
    handles, labels = [], []
    # Earlier lines are wider, so that one still shows where a later one covers it exactly.
    for row, width in zip(rows, np.linspace(1, min(len(rows), 3), len(rows))[::-1], strict=True):
        errors = np.mean([report.batch_errors for report in row.reports if len(report.batch_errors) == total], axis=0)
        heights = [errors[group].mean() for group in groups]
        (line,) = axes.plot(
            places, heights, linewidth=width, marker="." if total < 20 else "", markersize=4 + 2 * width
        )
        handles.append(line)
        labels.append(row.label)
        if shifts := row.reports[0].shifts:
            at = np.add(shifts, 0.5)
            handles += axes.plot(at, np.interp(at, places, heights), "v", color=line.get_color(), markersize=7)
            labels.append("a shift that it detected")
    named = [next(same) for _, same in groupby(starts, key=lambda start: start[0])]
    named = named[:: math.ceil(len(named) / _MOST_NAMES)]
    axes.set_xticks([batch for _, batch in named], [name for name, _ in named], rotation=-30, parse_math=False)
    for label in axes.get_xticklabels():
        label.set(horizontalalignment="left", fontsize=8)
    axes.grid(axis="x", color="0.85")
    axes.set(xlim=(0, total), ylabel="online error (%)", xlabel=f"{total} batches")
    axes.spines[["top", "right"]].set_visible(False)
    for text in axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False).get_texts():
        text.set(parse_math=False, fontsize=8)


@dataclass(frozen=True)
class Glimpse:
    """One image without and with the prompt, and the probabilities that each is given."""

    images: Tensor
    probabilities: Tensor
    summary: str = ""  # the method's own words for its prompt, parted by semicolons


def glimpse(method: Method, images: Tensor) -> Glimpse:
    """Of a batch's first image. The backbone sees the whole batch, since it may use its statistics."""
    told = method.inspect(images)
    prompted = told["prompted"]
    with torch.no_grad():
        logits = [method.model(images.to(prompted))[0], method.predict(images)[0]]
    pair = torch.stack([images[0].float().cpu(), prompted[0].float().cpu()])
    return Glimpse(pair, torch.stack(logits).float().softmax(dim=1).cpu(), told.get("summary", ""))


def save_prompt_plot(glimpses: Mapping[str, Mapping[str, Glimpse]], caption: str, path: PathLike) -> None:
    """For each method and domain: an image, the same under the prompt, and their difference, stretched."""
    blocks = []
    for method, domains in glimpses.items():
        shown = list(domains.items())[:_MOST_DOMAINS]
        blocks += [(method, shown[start : start + _ACROSS]) for start in range(0, len(shown), _ACROSS)]
    across = max(len(block) for _, block in blocks)
    lines = max(seen.summary.count(";") for _, block in blocks for _, seen in block)
    figure = Figure(figsize=(max(1.7 * across, 5), (5.6 + 0.16 * lines) * len(blocks)), layout="constrained")
    grid = figure.add_gridspec(3 * len(blocks), across)
    for index, (method, block) in enumerate(blocks):
        for column, (name, seen) in enumerate(block):
            said = [f"class {int(p.argmax())}, {float(p.max()):.1%}" for p in seen.probabilities]
            change = seen.images[1:] - seen.images[:1]
            most = float(change.abs().max())
            for row, (image, title) in enumerate(
                [
                    (seen.images[:1], f"{name}\nbefore: {said[0]}"),
                    (seen.images[1:], "\n".join([f"{method}: {said[1]}", *filter(None, seen.summary.split("; "))])),
                    (0.5 + change / (2 * most or 1), f"change, up to {255 * most:.3g}/255"),
                ]
            ):
                draw_images(figure.add_subplot(grid[3 * index + row, column]), image, title)
    figure.suptitle(_wrapped(caption, figure.get_figwidth()), fontsize=9, parse_math=False)
    save_figure(figure, path)
