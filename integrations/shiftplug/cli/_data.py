"""The flags that say how data is read, and the summary of what was understood. Every command with data shares them."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shiftplug._core.errors import printable
from shiftplug.cli._arguments import numbers

if TYPE_CHECKING:
    from shiftplug._data.image_set import ImageSet

Holdout = Annotated[
    float | None, typer.Option(metavar="SHARE", help="Make a test split of this share of the training images.")
]
Layout = Annotated[
    str | None, typer.Option(metavar="NAME", help="classes, domains, table or masks, where there are two readings.")
]
Labels = Annotated[Path | None, typer.Option(metavar="FILE", help="The folder's table of labels [found beside it].")]
FileColumn = Annotated[str | None, typer.Option(metavar="NAME", help="The table's column of images [worked out].")]
LabelColumn = Annotated[str | None, typer.Option(metavar="NAME", help="Its column of labels [worked out].")]
PixelRange = Annotated[
    str | None, typer.Option(metavar="BLACK,WHITE", help="For images that are not bytes: 0,4095 for 12 bits.")
]
Split = Annotated[str | None, typer.Option(metavar="NAME", help="The split to play [test, or else val].")]
MaskMap = Annotated[
    str | None, typer.Option(metavar="PAIRS|FILE", help="The class of each value of a mask: 0=0,128=1,7=ignore.")
]
Ignore = Annotated[
    str | None, typer.Option(metavar="N,...|none", help="Values of a mask that are not scored [255, unless binary].")
]


def read_options(
    holdout: float | None,
    layout: str | None,
    labels: Path | None,
    file_column: str | None,
    label_column: str | None,
    pixel_range: str | None,
) -> dict[str, Any]:
    """The keywords of `load_data` and `load_domains`."""
    table = {"labels": labels, "file_column": file_column, "label_column": label_column}
    return table | {"holdout": holdout, "layout": layout, "pixel_range": numbers("--pixel-range", pixel_range, float)}


def mask_options(mask_map: str | None, ignore: str | None) -> dict[str, Any]:
    """More keywords of `load_domains`."""
    return {"mask_map": mask_map, "ignore": () if ignore == "none" else numbers("--ignore", ignore, int)}


def show_sets(data: str, sets: Mapping[str, "ImageSet"]) -> None:
    from shiftplug._data.layouts.summary import summarize

    show_summary(f"Data: {data}", summarize(sets))


def show_summary(title: str, rows: Iterable[tuple[str, str]], *, err: bool = True) -> None:
    listed = list(rows)
    width = max(len(label) for label, _ in listed)
    lines = [title, *(f"  {label:<{width}}  {text}" for label, text in listed)]
    typer.echo("\n".join(map(printable, lines)), err=err)
