"""What `compare` returns: its rows, its choice at each size, and its table and verdict."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike

from shiftplug._core.errors import printable
from shiftplug._core.files import PathLike
from shiftplug._core.provenance import FULL_DATA
from shiftplug._reports.results import Score
from shiftplug._reports.table import Table, as_text, table


class SetRow(TypedDict):
    """The sets of one provider and size; or all the training images."""

    provider: str
    ipc: int | None  # None for all the images
    images: int
    accuracy: float
    std: float | None  # None if there is only one different set
    sets: int  # the different ones
    over: str  # what the sets differ in: "draws" or "seeds"
    seconds: float | None  # to make one


class Choice(TypedDict):
    """Which provider to use at one size."""

    ipc: int
    use: str
    condensed: str
    cheaper: str  # the better of those that pick real images
    difference: float  # in points, positive if `condensed` is ahead of `cheaper`
    margin: float  # the most that the test set's noise explains, at 95%


def row_of(rows: list[SetRow], provider: str, ipc: int | None) -> SetRow:
    return next(row for row in rows if (row["provider"], row["ipc"]) == (provider, ipc))


@dataclass(frozen=True, kw_only=True)
class SetComparison:
    """What `compare` returns. It prints as a table, and a sentence that says which set to use.

    Attributes:
        title: The training, the backbones and the test images.
        rows: For each provider and size, and for the provider "whole": its `provider`, `ipc`, `images`, `accuracy` in
            percent, `std` over its different `sets` or None, and the `seconds` that one took to make.
        choices: For each `ipc`: the provider to `use`, the `cheaper` pick, the condensed set's `difference` from that
            in points, and the 95% `margin` of the test set's noise.
        scores: The `Score` of each set.

    Example:
        >>> found = shiftplug.compare(train, test, ipc=1, backbone=tiny_backbone(), provider="herding", draws=2)
        >>> [row["provider"] for row in found.rows], found.verdict.startswith("Use ")
        (['random', 'central', 'herding', 'whole'], True)
    """

    title: str
    rows: list[SetRow]
    choices: list[Choice]
    scores: list[Score] = field(repr=False)

    @property
    def verdict(self) -> str:
        """One sentence: which set to use at each size, and how far it is from training on everything."""
        return sentence(self.rows, self.choices)

    def save_plot(self, path: PathLike) -> None:
        """Draw accuracy against images per class in `path`, a .png, .pdf or .svg."""
        from shiftplug._reports.plots.score_plots import save_comparison_plot  # slow to import

        save_comparison_plot(self.rows, self.title, self.verdict, path)

    def __str__(self) -> str:
        return f"{printable(self.title)}\n\n{as_text(comparison_table(self))}\n\n{printable(self.verdict)}"


def comparison_table(found: SetComparison) -> Table:
    whole, lines = row_of(found.rows, FULL_DATA, None), []
    for row in found.rows:
        spread = ("", "") if row["std"] is None else (f"{row['std']:.1f}", f"{row['sets']} {row['over']}")
        gap = "" if row is whole else f"{row['accuracy'] - whole['accuracy']:+z.1f}"
        seconds = "" if row["seconds"] is None else f"{row['seconds']:,.0f}"
        name = "all the data" if row is whole else row["provider"]
        lines.append([name, row["ipc"] or "", f"{row['images']:,}", f"{row['accuracy']:.1f}", *spread, gap, seconds])
    header = ["set", "ipc", "images", "accuracy", "sd", "over", "vs all", "seconds to make"]
    return table("Test accuracy (%)", header, lines)


def sections(found: SetComparison) -> dict[str, list[dict[str, Any]]]:
    """Those of a results file."""
    summary = {"title": found.title, "rows": found.rows, "choices": found.choices, "verdict": found.verdict}
    return {"compare": [summary], "score": list(map(asdict, found.scores))}


def paired_difference(ours: ArrayLike, theirs: ArrayLike) -> tuple[float, float]:
    """The difference in accuracy and its 95% margin, in points. Each has every image's mean correctness.

    It is the t-test on each image's difference, with one win added for each side. Without those, a few images that
    all fall one way would have no variance, and would pass for proof.
    """
    from scipy.stats import t  # slow to import

    differences = np.asarray(ours, float) - np.asarray(theirs, float)
    count, padded = len(differences), np.append(differences, [1, -1])
    noise = t.ppf(0.975, max(count - 1, 1)) * padded.std() * np.sqrt(count + 2)  # of the differences' sum
    return float(100 * differences.mean()), float(100 * noise / count)


def choose(ipc: int, right: Mapping[str, ArrayLike], condensed: str) -> Choice:
    """`right` has each provider's mean correctness on every image. Of equal picks, the first is the cheaper."""
    picks = [name for name in right if name != condensed]
    cheaper = max(picks, key=lambda name: round(float(np.asarray(right[name], float).mean()), 6))
    difference, margin = paired_difference(right[condensed], right[cheaper])
    use = condensed if difference > margin else cheaper
    return Choice(ipc=ipc, use=use, condensed=condensed, cheaper=cheaper, difference=difference, margin=margin)


def sentence(rows: list[SetRow], choices: list[Choice]) -> str:
    whole = row_of(rows, FULL_DATA, None)
    advice = [f"{choice['use']} at ipc {choice['ipc']} ({_reason(choice)})" for choice in choices]
    gaps = [round(whole["accuracy"] - row_of(rows, each["use"], each["ipc"])["accuracy"], 1) for each in choices]
    if min(gaps) > 0:
        distance = f"{_listed([f'{gap:.1f}' for gap in gaps])} points higher"
    else:
        distance = _listed([f"{abs(gap):.1f} points {'lower' if gap < 0 else 'higher'}" for gap in gaps])
    return f"Use {_listed(advice)}; training on all {whole['images']:,} images scores {distance}."


def _reason(choice: Choice) -> str:
    if abs(choice["difference"]) < min(0.05, choice["margin"]):
        return f"{choice['condensed']} scores the same"
    size, beyond = f"{abs(choice['difference']):.1f} points", abs(choice["difference"]) > choice["margin"]
    noise = f"{'beyond' if beyond else 'within'} the test set's noise of {choice['margin']:.1f}"
    if choice["use"] == choice["condensed"]:
        return f"{size} above {choice['cheaper']}, {noise}"
    return f"{choice['condensed']} is {size} {'below' if choice['difference'] < 0 else 'above'} it, {noise}"


def _listed(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
