"""Pictures, in the format that their suffix names. Users' names are drawn as they are, never as mathematics."""

import io
import textwrap
import warnings
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from shiftplug._core.errors import printable
from shiftplug._core.files import PathLike, write_atomically
from shiftplug._reports.own_files import SUBJECT_KEY


def draw_images(axes: Axes, images: Tensor, title: str, *, across: bool = False) -> None:
    """Images in a column, or a row, clipped to [0, 1]. The title may have several lines."""
    framed = torch.nn.functional.pad(images.cpu().clamp(0, 1).expand(-1, 3, -1, -1), (0, 1, 0, 1), value=1)
    axes.imshow(torch.cat(list(framed), dim=2 if across else 1).permute(1, 2, 0).numpy(), interpolation="nearest")
    axes.set_title("\n".join(map(printable, title.split("\n"))), fontsize=9, parse_math=False)
    axes.set_anchor("N")
    axes.set_axis_off()


def save_figure(figure: Figure, path: PathLike, subject: str | None = None) -> None:
    """A PNG may be marked with its `subject`, by which `own_files.shows` knows it."""
    content, marks = io.BytesIO(), None if subject is None else {SUBJECT_KEY: ascii(subject)}
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # a glyph that the font lacks
        figure.savefig(content, format=Path(path).suffix[1:].lower(), dpi=110, bbox_inches="tight", metadata=marks)
    write_atomically(path, content.getvalue())


def wrap_caption(caption: str, inches: float) -> str:
    return textwrap.fill(printable(caption), int(14 * inches), break_on_hyphens=False)  # letters of 9 points
