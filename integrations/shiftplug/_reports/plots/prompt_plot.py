"""A picture of what a prompt does to an image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from matplotlib.figure import Figure
from torch import Tensor

from shiftplug._core.files import PathLike
from shiftplug._core.text import printable
from shiftplug._reports.plots.pictures import draw_images, save_figure, wrap_caption

_MOST_DOMAINS, _ACROSS = 16, 8  # in a picture of prompts
_LONGEST_NAME = 18  # that fits over a picture


@dataclass(frozen=True)
class PromptPreview:
    """One image without and with the prompt, and the probabilities that a classifier gives to each."""

    images: Tensor
    probabilities: Tensor | None
    summary: str = ""  # the method's own words for its prompt, parted by semicolons
    classes: Sequence[str] | None = None

    def answers(self) -> list[str]:
        """The likeliest class without and with the prompt, each with its probability."""
        rows = () if self.probabilities is None else self.probabilities
        return [f"{self._name(int(row.argmax()), len(row))}, {float(row.max()):.1%}" for row in rows]

    def _name(self, index: int, count: int) -> str:
        if self.classes is None or len(self.classes) != count:
            return f"class {index}"
        name = printable(self.classes[index])
        return name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."


def save_prompt_plot(previews: Mapping[str, Mapping[str, PromptPreview]], caption: str, path: PathLike) -> None:
    """For each method and domain: an image, the same under the prompt, and their difference, stretched."""
    blocks = []
    for method, domains in previews.items():
        shown = list(domains.items())[:_MOST_DOMAINS]
        blocks += [(method, shown[start : start + _ACROSS]) for start in range(0, len(shown), _ACROSS)]
    across = max(len(block) for _, block in blocks)
    lines = max(preview.summary.count(";") for _, block in blocks for _, preview in block)
    figure = Figure(figsize=(max(1.7 * across, 5), (5.6 + 0.16 * lines) * len(blocks)), layout="constrained")
    grid = figure.add_gridspec(3 * len(blocks), across)
    for index, (method, block) in enumerate(blocks):
        for column, (name, preview) in enumerate(block):
            before, after = [f": {answer}" for answer in preview.answers()] or ("", "")
            change = preview.images[1:] - preview.images[:1]
            most = float(change.abs().max())
            for row, (image, title) in enumerate(
                [
                    (preview.images[:1], f"{printable(name)}\nbefore{before}"),
                    (
                        preview.images[1:],
                        "\n".join([f"{method}{after}", *filter(None, preview.summary.split("; "))]),
                    ),
                    (0.5 + change / (2 * most or 1), f"change, up to {255 * most:.3g}/255"),
                ]
            ):
                draw_images(figure.add_subplot(grid[3 * index + row, column]), image, title)
    figure.suptitle(wrap_caption(caption, figure.get_figwidth()), fontsize=9, parse_math=False)
    save_figure(figure, path)
