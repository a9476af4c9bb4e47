"""Pictures, in the format that their suffix names. Users' names are drawn as they are, never as mathematics."""

import io
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from shiftplug._files import PathLike, write_whole
from shiftplug.data._condensed import CondensedSet
from shiftplug.evaluation._results import Report

_MOST_CLASSES, _MOST_IMAGES = 100, 10  # on a contact sheet


def draw_images(axes: Axes, images: Tensor, title: str, *, across: bool = False) -> None:
    """Images in a column, or a row, clipped to [0, 1]."""
    framed = torch.nn.functional.pad(images.cpu().clamp(0, 1).expand(-1, 3, -1, -1), (0, 1, 0, 1), value=1)
    axes.imshow(torch.cat(list(framed), dim=2 if across else 1).permute(1, 2, 0).numpy(), interpolation="nearest")
    axes.set_title(title, fontsize=9, parse_math=False)
    axes.set_anchor("N")
    axes.set_axis_off()


def save_figure(figure: Figure, path: PathLike) -> None:
    content = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # a glyph that the font lacks
        figure.savefig(content, format=Path(path).suffix[1:].lower(), dpi=110, bbox_inches="tight")
    write_whole(path, content.getvalue())


def save_contact_sheet(small: CondensedSet, path: PathLike) -> None:
    """A column of images under each class's name."""
    labels, counts = small.labels.unique(return_counts=True)
    shown, depth = labels[:_MOST_CLASSES].tolist(), min(int(counts.max()), _MOST_IMAGES)
    columns = min(len(shown), 10)
    rows = math.ceil(len(shown) / columns)
    figure = Figure(figsize=(max(columns, 4), rows * (0.9 * depth + 0.3) + 0.4), layout="constrained")
    drawn = 0
    for place, label in enumerate(shown):
        images, name = small.images[small.labels == label][:depth], small.classes[label]
        draw_images(figure.add_subplot(rows, columns, place + 1), images, name if len(name) < 15 else f"{name[:12]}...")
        drawn += len(images)
    part = "" if drawn == len(small) else f"{drawn} of "
    packing = f", packed in {len(small.slots)} slots" if small.packed else ""
    figure.suptitle(f"{small.provenance.get('provider', 'set')}: {part}{len(small)} images{packing}", parse_math=False)
    save_figure(figure, path)


def save_stream_picture(reports: Sequence[Report], samples: Mapping[str, Tensor], path: PathLike) -> None:
    """A few images of each domain, above each method's error on it."""
    figure = Figure(figsize=(2.2 * len(samples), 4.2), layout="constrained")
    grid = figure.add_gridspec(2, len(samples), height_ratios=(1, 4))
    for column, (name, images) in enumerate(samples.items()):
        draw_images(figure.add_subplot(grid[0, column]), images, name, across=True)
    axes = figure.add_subplot(grid[1, :])
    width = 0.8 / len(reports)
    for index, report in enumerate(reports):
        places = [column - 0.4 + (index + 0.5) * width for column in range(len(samples))]
        bars = axes.bar(places, list(report.errors.values()), width, label=f"{report.method}: {report.mean_error:.1f}")
        axes.bar_label(bars, fmt="%.1f", fontsize=8)
    axes.set(ylabel="online error (%)", xticks=[], xlim=(-0.5, len(samples) - 0.5))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(title="mean error", loc="outside right center", frameon=False)
    save_figure(figure, path)
