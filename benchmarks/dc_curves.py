"""Accuracy against time on CIFAR-10, for `dc-fast`, `dc` and the coresets, beside the published figures.

python benchmarks/dc_curves.py $SHIFTPLUG_TEST_DATA/cifar10 --out curves --plot docs/dc-fast.png

Each point is one set and one network. Points are kept in --out, so the same command goes on from where it stopped.
"""

import argparse
import json
import os
from pathlib import Path

from matplotlib.figure import Figure

import shiftplug

CORESETS = ("random", "herding", "k-center", "forgetting")
ITERATIONS = {1: {"dc-fast": (0, 30, 100, 300, 1000), "dc": (5, 25)}, 10: {"dc-fast": (0, 100, 400, 1600), "dc": (1,)}}
PUBLISHED = {1: {"DC": 28.3, "random": 14.4}, 10: {"DC": 44.9, "random": 26.0}}  # by Zhao, Mopuri and Bilen


def point(args: argparse.Namespace, provider: str, ipc: int, **options: int) -> tuple[float, float]:
    """The seconds that the set took, and its accuracy."""
    name = "-".join(map(str, (provider, ipc, *options.values())))
    made, scored = args.out / f"{name}.safetensors", args.out / f"{name}.json"
    if not made.exists():
        shiftplug.provide(provider, shiftplug.load_data(args.data), ipc=ipc, device="cpu", **options).save(made)
    small = shiftplug.CondensedSet.load(made)
    if not scored.exists():
        scored.write_text(json.dumps(shiftplug.score(small, shiftplug.load_data(args.data, split="test")).accuracy))
    return small.provenance["seconds"], json.loads(scored.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--plot", required=True)
    parser.add_argument("--ipc", type=int, choices=ITERATIONS, default=1)
    args = parser.parse_args()

    os.environ["SHIFTPLUG_CACHE"] = str(args.out)  # so that the coresets' network is trained here, and timed
    ipc = args.ipc
    lines = {name: [point(args, name, ipc, iterations=n) for n in counts] for name, counts in ITERATIONS[ipc].items()}
    lines |= {name: [point(args, name, ipc)] for name in CORESETS}
    # The first to need that network trained it, and the others found it in the cache. Each is charged for it.
    training = lines["herding"][0][0] - lines["k-center"][0][0]

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for (name, points), marker in zip(lines.items(), "oosD^v", strict=True):
        cached = name in CORESETS[2:]
        seconds, accuracies = [max(1, taken + cached * training) for taken, _ in points], [a for _, a in points]
        axes.plot(seconds, accuracies, marker=marker, label=name, linestyle="" if name in CORESETS else "-")
        print(f"{name}:", *(f"{a:.1f} in {s:.0f} s;" for s, a in zip(seconds, accuracies, strict=True)))
    for name, accuracy in PUBLISHED[ipc].items():
        axes.axhline(accuracy, color="0.5", linestyle="--", linewidth=1, zorder=0)
        axes.text(0.35, accuracy, f"{name}, reported", transform=axes.get_yaxis_transform(), va="bottom", color="0.4")
    axes.set(xscale="log", xlabel="seconds to make the set (1 at least)", ylabel="test accuracy (%)")
    axes.set_title(f"CIFAR-10, ipc {ipc}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(args.plot, dpi=100)


if __name__ == "__main__":
    main()
