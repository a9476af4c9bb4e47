"""Rebuilds a table or a figure of the Visual Domain Prompt paper (Gan et al., AAAI 2023).

    python examples/vdp_paper.py table3
    python examples/vdp_paper.py figure4 --benchmark cifar10 --limit 1000 --seeds 3

It plays the official corruptions if they are in the root, and otherwise regenerates them from clean images.
Any other flag goes to `shiftplug evaluate`: --model, --checkpoint, --limit, --seeds, --device and so on.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure


@dataclass(frozen=True)
class Benchmark:
    model: str
    folder: str  # of the official corruptions
    clean: str | None  # what to regenerate them from
    sizes: str  # of the prompts, in Figure 4's left panel
    size: int  # in its right panel: the paper's 20 of 224 pixels, or the same share of 32


BENCHMARKS = {
    "cifar10": Benchmark("robustbench:cifar10/Standard", "CIFAR-10-C", "cifar10", "2,4,8,16", 3),
    "cifar100": Benchmark("robustbench:cifar100/Hendrycks2020AugMix_ResNeXt", "CIFAR-100-C", "cifar100", "2,4,8,16", 3),
    "imagenet": Benchmark("robustbench:imagenet/Standard_R50", "ImageNet-C", None, "10,20,30,50,100", 20),
}
USUAL = {"table2": "cifar100", "table3": "cifar10", "table7": "cifar10", "figure4": "imagenet"}

# Mean errors (%) from the paper. They are printed beside the measured ones, and never used.
REPORTED = {
    ("table2", "cifar100"): "source 46.4, norm 35.4, pseudo-label 46.2, tent 60.9, cotta 32.5, vdp 16.8",
    ("table3", "cifar10"): "source 43.5, norm 20.4, pseudo-label 19.8, tent 20.7 (reset: 18.6), cotta 16.2, vdp 13.9",
    ("table7", "cifar10"): "neither (CoTTA's figure) 16.2, specific 14.9, agnostic 15.2, both 13.9",
    ("table7", "cifar100"): "neither (CoTTA's figure) 32.5, specific 17.8, agnostic 19.5, both 16.3",
    ("table7", "imagenet"): "neither (CoTTA's figure) 63.0, specific 52.4, agnostic 53.2, both 51.5",
    ("figure4", "imagenet"): "size 30, placed at random, is best",
}

FIRING = 0.02  # a threshold near the usual change in mean confidence between batches; the published 0.25 is far above


def steps(recipe: str, benchmark: Benchmark) -> list[str]:
    """The flags of each `shiftplug evaluate`."""
    if recipe == "table7":
        return [
            "--method source,norm,cotta",
            "--method vdp -o specific=true -o agnostic=false",
            f"--method vdp -o specific=false,true -o agnostic=true -o threshold=0.25,{FIRING}",
            "--method vdp -o update=model -o specific=false,true -o agnostic=false,true",
        ]
    if recipe == "figure4":
        distances = ",".join(str(benchmark.size * times) for times in (-2, -1, 1, 2))
        return [
            f"--method source,norm,vdp -o size={benchmark.sizes} -o placement=random,center,top-left",
            f"--method vdp -o size={benchmark.size} -o distance=0,{distances}",
        ]
    return ["--method source,norm,pseudo-label,tent,cotta,roid,vdp", "--method tent --protocol reset"]


def data_flags(name: str, data: str | None, root: Path) -> list[str]:
    benchmark = BENCHMARKS[name]
    data = data or (f"{name}-c" if (root / benchmark.folder).is_dir() else benchmark.clean)
    if data is None:
        sys.exit(f"error: {root / benchmark.folder} is not there; give --data {name}-c to download it, or clean images")
    official = data in [f"{each}-c" for each in BENCHMARKS]
    return ["--data", data, "--root", str(root), *([] if official else ["--corrupt", "all"])]


def shiftplug(*arguments: str | Path, quiet: bool = False) -> None:
    command = [sys.executable, "-m", "shiftplug", *map(str, arguments)]
    if status := subprocess.run(command, stdout=subprocess.DEVNULL if quiet else None, check=False).returncode:
        sys.exit(status)


def draw_figure4(files: list[Path], path: Path) -> None:
    by_size, by_distance = (json.loads(file.read_text())["evaluate"] for file in files)
    norm = statistics.fmean(report["mean_error"] for report in by_size if report["method"] == "norm")
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, reports, option in zip(panels, (by_size, by_distance), ("size", "distance"), strict=True):
        lines: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for report in reports:
            if report["method"] == "vdp":
                options = report["provenance"]["options"]
                lines[options["placement"]][options[option]].append(report["mean_error"])
        for placement, errors in lines.items():
            places = sorted(errors)
            axes.plot(places, [statistics.fmean(errors[place]) for place in places], "o-", label=placement)
        axes.axhline(norm, color="0.5", linestyle="--", label="norm")
        axes.set(xlabel=f"{option} (pixels)", xticks=places)
    panels[0].set_ylabel("online error (%)")
    panels[0].legend(frameon=False)
    origin = next(iter(by_size[0]["provenance"]["data"].values()))
    figure.suptitle(f"vdp on {origin['kind']} corruptions: {Path(origin['source']).name}", parse_math=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("recipe", choices=USUAL)
    parser.add_argument("--benchmark", choices=BENCHMARKS, help="left out, the one that the paper uses")
    parser.add_argument("--data", help="cifar10-c, cifar100-c or imagenet-c to download it, or clean images")
    parser.add_argument("--root", type=Path, default=os.environ.get("SHIFTPLUG_CACHE") or "~/.cache/shiftplug")
    parser.add_argument("--out", type=Path, default="shiftplug-results", help="a folder for the tables and plots")
    args, passed_on = parser.parse_known_args()

    name = args.benchmark or USUAL[args.recipe]
    shared = ["--model", BENCHMARKS[name].model, *data_flags(name, args.data, args.root.expanduser()), *passed_on]
    stem, files = args.out.expanduser() / f"{args.recipe}-{name}", []
    for number, flags in enumerate(steps(args.recipe, BENCHMARKS[name]), start=1):
        files.append(Path(f"{stem}-part{number}.json"))
        shiftplug("evaluate", *flags.split(), *shared, "--json", files[-1], quiet=True)

    shiftplug("report", *files, "--json", f"{stem}.json", quiet=True)  # earlier results are kept, under a number
    tables = ["--csv", f"{stem}.csv", "--markdown", f"{stem}.md", "--latex", f"{stem}.tex", "--overwrite"]
    if args.recipe == "figure4":
        shiftplug("report", *files, *tables)
        draw_figure4(files, Path(f"{stem}.png"))
    else:
        shiftplug("report", *files, *tables, "--plot", f"{stem}.png")
    for file in files:
        file.unlink()
    if reported := REPORTED.get((args.recipe, name)):
        print(f"Reported by the paper, for {BENCHMARKS[name].model} on all of {BENCHMARKS[name].folder}: {reported}")
    print(f"Saved {stem}.json, .csv, .md, .tex and .png")


if __name__ == "__main__":
    main()
