"""Accuracy against images per class, with a line for each provider and one for all the training images."""

from matplotlib.figure import Figure

from shiftplug._core.errors import printable
from shiftplug._core.files import PathLike
from shiftplug._core.provenance import FULL_DATA
from shiftplug._reports.plots.pictures import save_figure, wrap_caption
from shiftplug._reports.plots.score_plots import finish_ipc_axes
from shiftplug._reports.set_comparison.records import SetRow, row_of

_INCHES = 7.5
_STYLES = (("0.55", "s", 0.98), ("tab:blue", "^", 1), ("tab:red", "o", 1.02))  # the shift keeps equal scores visible


def save_comparison_plot(rows: list[SetRow], title: str, verdict: str, path: PathLike) -> None:
    figure = Figure(figsize=(_INCHES, 4.6), layout="constrained")
    axes, whole = figure.add_subplot(), row_of(rows, FULL_DATA, None)
    lines = {f"all {whole['images']:,} images": axes.axhline(whole["accuracy"], color="0.2", linestyle="--", lw=1)}
    sizes = sorted({row["ipc"] for row in rows if row["ipc"]})
    providers = dict.fromkeys(row["provider"] for row in rows if row["ipc"])
    for provider, (colour, marker, shift) in reversed(list(zip(providers, _STYLES, strict=True))):
        own, places = [row_of(rows, provider, ipc) for ipc in sizes], [ipc * shift for ipc in sizes]
        (line,) = axes.plot(places, [row["accuracy"] for row in own], color=colour, marker=marker)
        for place, row in zip(places, own, strict=True):
            if row["std"] is not None:
                axes.errorbar([place], [row["accuracy"]], row["std"], color=colour, capsize=3)
        most = max(own, key=lambda row: row["sets"])
        spread = f"\n(bars: sd over {most['sets']} {most['over']})" if most["sets"] > 1 else ""
        lines[printable(provider) + spread] = line
    finish_ipc_axes(axes, sizes, list(lines.values()), list(lines))
    axes.set_xlim(sizes[0] / 1.3, sizes[-1] * 1.3)
    axes.grid(axis="y", color="0.92")
    axes.set_title(wrap_caption(title, _INCHES - 1.5), fontsize=9, parse_math=False)
    figure.supxlabel(wrap_caption(verdict, _INCHES), fontsize=9, parse_math=False)
    save_figure(figure, path)
