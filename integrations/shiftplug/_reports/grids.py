"""The tables that follow the main one: the clean error, the other metrics by domain, and the metrics by class."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from shiftplug._reports.columns import Column, class_columns, clean_columns, mean_of, metric_columns
from shiftplug._reports.comparison import Comparison

_MOST_CLASSES = 20  # across a table: Cityscapes' 19 fit


@dataclass(frozen=True)
class Grid:
    title: str
    columns: Sequence[Sequence[str]]  # each with its name first
    left: int  # how many of them are text


def grids(comparison: Comparison, *, each_domain: bool) -> Iterator[Grid]:
    """A class's figure is given for `each_domain`, or else as its mean over the domains that have one."""
    if clean := clean_columns(comparison):
        cells = [["method", *(row.label for row in comparison.rows)], *([each.name, *each.cells()] for each in clean)]
        yield Grid(f"Clean {comparison.rows[0].reports[0].measure} (%) after each domain", cells, 1)
    if others := comparison.metrics[1:]:
        blocks = {name: metric_columns(comparison, name) for name in others}
        yield Grid("Other metrics (%)", _stacked(comparison, "metric", blocks), 2)
    by_class = {name: class_columns(comparison, name) for name in comparison.rows[0].reports[0].class_metrics}
    if each_domain:
        for metric, classes in by_class.items():
            blocks = {
                domain: [own[index].named(name) for name, own in classes.items()]
                for index, domain in enumerate(comparison.domains)
            }
            yield from _cut(f"{metric} by class (%)", _stacked(comparison, "domain", blocks))
    elif by_class:
        blocks = {metric: class_means(classes) for metric, classes in by_class.items()}
        title = "By class (%)" + (", mean over domains" if len(comparison.domains) > 1 else "")
        yield from _cut(title, _stacked(comparison, "metric", blocks))


def class_means(classes: dict[str, list[Column]]) -> list[Column]:
    return [mean_of(name, domains) for name, domains in classes.items()]


def _stacked(comparison: Comparison, heading: str, blocks: dict[str, list[Column]]) -> list[list[str]]:
    """Blocks of the same columns, one below another. Each has a row for each method."""
    return [
        [heading, *(name for name in blocks for _ in comparison.rows)],
        ["method", *(row.label for _ in blocks for row in comparison.rows)],
        *(
            [same[0].name, *(cell or "-" for column in same for cell in column.cells())]
            for same in zip(*blocks.values(), strict=True)
        ),
    ]


def _cut(title: str, columns: list[list[str]]) -> Iterator[Grid]:
    for start in range(2, len(columns), _MOST_CLASSES):
        part = [*columns[:2], *columns[start : start + _MOST_CLASSES]]
        yield Grid(title if start == 2 else f"{title}, continued", part, 2)
