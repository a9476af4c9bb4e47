"""Plots accuracy against time on CIFAR-10 at ten images a class: scores of ours, and the published figures.

python benchmarks/dc_curves.py scores.json more-scores.json --plot docs/condensation.png

The files are what `shiftplug score --json` wrote. Sets of another `ipc` are left out.
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

# Accuracy and GPU hours, as others report them
REPORTED = {"DC": (44.9, 1.4), "DSA": (52.1, 1.7), "MTT": (65.3, 6.8), "IDC, packed": (67.5, 22)}
REPORTED_WITHOUT_TIME = {"NCFM, packed": 71.8, "IDC": 58.3}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--plot", required=True)
    args = parser.parse_args()

    lines: dict[str, list[tuple[float, float]]] = {}
    for score in (score for file in args.files for score in json.loads(file.read_text())["score"]):
        if (made := score["provenance"]["set"])["ipc"] == 10:
            name = made["provider"] + ", packed" * made["packed"]
            lines.setdefault(name, []).append((made["seconds"] / 60, score["accuracy"]))

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, points in lines.items():
        axes.plot(*zip(*sorted(points), strict=True), marker="o", label=f"{name}: measured, on a CPU")
    accuracies, hours = zip(*REPORTED.values(), strict=True)
    axes.plot([60 * each for each in hours], accuracies, "s", color="0.4", fillstyle="none", label="reported, on a GPU")
    for name, (accuracy, each) in REPORTED.items():
        axes.annotate(name, (60 * each, accuracy), (-6, 5), textcoords="offset points", ha="right", color="0.3")
    for name, accuracy in REPORTED_WITHOUT_TIME.items():
        axes.axhline(accuracy, color="0.6", linestyle="--", linewidth=1, zorder=0)
        place = axes.get_yaxis_transform()
        axes.text(0.99, accuracy, f"{name}, reported", transform=place, ha="right", va="bottom", color="0.3")
    axes.set(xscale="log", xlabel="minutes to make the set", ylabel="test accuracy (%)", title="CIFAR-10, ipc 10")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(y=0.08)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(args.plot, dpi=100)


if __name__ == "__main__":
    main()
