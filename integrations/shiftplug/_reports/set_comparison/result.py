"""What `compare` returns, and its table."""

from dataclasses import asdict, dataclass, field
from typing import Any

from rich.table import Table

from shiftplug._core.errors import printable
from shiftplug._core.files import PathLike
from shiftplug._core.provenance import FULL_DATA
from shiftplug._reports.results import Score
from shiftplug._reports.set_comparison.records import Choice, SetRow, row_of
from shiftplug._reports.set_comparison.verdict import sentence
from shiftplug._reports.tables import as_text, table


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
        from shiftplug._reports.set_comparison.plot import save_comparison_plot  # slow to import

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
