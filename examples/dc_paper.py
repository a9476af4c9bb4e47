"""Rebuilds the two tables of the condensation paper.

    python examples/dc_paper.py main --budget small --data mnist,fashion-mnist
    python examples/dc_paper.py cross --budget tiny

Every set and score is kept in --out, so the same command goes on from where it stopped.
"""

import argparse
import hashlib
import json
import math
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table

import shiftplug

DATA = {"main": "mnist,fashion-mnist,svhn,cifar10", "cross": "mnist"}
PROVIDERS = "random,herding,k-center,forgetting,dc"
ARCHS = "mlp,convnet,lenet,alexnet,vgg11,resnet18"
MATCHED_AS = {"vgg11": "vgg11-bn", "resnet18": "resnet18-bn"}


@dataclass(frozen=True, kw_only=True)
class Budget:
    """None is as in the paper."""

    ipc: str
    sets: int
    networks: int
    whole_epochs: int
    steps: int | None = None  # of the images, in one condensation
    real_batch: int = 256
    inner: int | None = None
    epochs: int | None = None  # of a scored network; if given, there is no augmentation
    train: int | None = None  # images
    test: int | None = None


ONCE: dict[str, Any] = {"sets": 1, "networks": 1, "whole_epochs": 2}
PAPER = Budget(ipc="1,10,50", sets=5, networks=20, whole_epochs=300)
SMALL = Budget(ipc="1,10", steps=100, real_batch=32, inner=5, epochs=100, test=2000, **ONCE)
TINY = Budget(ipc="1,10", steps=10, real_batch=8, inner=1, epochs=15, train=1000, test=200, **ONCE)
BUDGETS = {
    "main": {"tiny": TINY, "small": SMALL, "paper": PAPER},
    "cross": {  # the ResNet costs thirty times what the ConvNet does
        "tiny": replace(TINY, ipc="1", steps=3, real_batch=4, epochs=8, test=100),
        "small": replace(SMALL, ipc="1", steps=40, real_batch=8, epochs=50, test=1000),
        "paper": replace(PAPER, ipc="1"),
    },
}


class Cells:
    """The figures for one data set."""

    def __init__(self, name: str, budget: Budget, args: argparse.Namespace) -> None:
        self.name, self.budget, self.device = name, budget, args.device
        self.train, self.test = (shiftplug.load_data(name, split=split, root=args.root) for split in ("train", "test"))
        # Named after all that the figures depend on, so that other data or another budget never finds these.
        content = [shiftplug.ClassImages(split).sha256 for split in (self.train, self.test)]
        key = hashlib.sha256(repr([content, replace(budget, ipc="")]).encode()).hexdigest()[:8]
        self.folder, self.results = args.out / f"{Path(name).name}-{args.budget}-{key}", []
        self.folder.mkdir(parents=True, exist_ok=True)
        if budget.train:
            rows = torch.randperm(len(self.train), generator=torch.Generator().manual_seed(0))[: budget.train]
            self.train = torch.utils.data.Subset(self.train, rows.tolist())
            self.train.classes = self.train.dataset.classes

    def condensed(self, provider: str, ipc: int, arch: str, seed: int) -> shiftplug.CondensedSet:
        file, budget = self.file(provider, ipc, arch, f"seed{seed}.safetensors"), self.budget
        if not file.exists():
            options: dict[str, Any] = {}
            if provider in ("dc", "dsa"):
                iterations = math.ceil(budget.steps / min(ipc, 50)) if budget.steps else 1000
                options = {"iterations": iterations, "real_batch": budget.real_batch, "inner": budget.inner}
                options["arch"] = MATCHED_AS.get(arch, arch)
            elif provider == "dc-fast" and budget.steps:
                options = {"iterations": budget.steps // 2, "real_batch": budget.real_batch}
            elif provider in ("herding", "k-center", "forgetting"):
                options = {"epochs": budget.whole_epochs}
            print(f"Making {file}", file=sys.stderr)
            where = {"seed": seed, "device": self.device, "checkpoint": f"{file}.checkpoint"}
            shiftplug.provide(provider, self.train, ipc=ipc, **where, **options).save(file)
        return shiftplug.CondensedSet.load(file)

    def accuracy(self, provider: str, ipc: int = 0, matched: str = "convnet", scored: str = "convnet") -> str:
        file, budget = self.file(provider, ipc, matched, f"on-{scored}.json"), self.budget
        if not file.exists():
            how: dict[str, Any] = {"networks": budget.networks, "epochs": budget.epochs}
            if provider == "whole":
                sets, how = self.train, {"networks": budget.sets, "epochs": budget.whole_epochs}
            else:
                sets = [self.condensed(provider, ipc, matched, seed) for seed in range(budget.sets)]
                how["augment"] = "none" if budget.epochs else None
            print(f"Scoring {file}", file=sys.stderr)
            score = shiftplug.score(sets, self.test, arch=scored, limit=budget.test, device=self.device, **how)
            partial = file.with_suffix(".partial")
            partial.write_text(json.dumps({"format": "shiftplug.results", "version": 1, "score": [asdict(score)]}))
            partial.replace(file)
        self.results.append(str(file))
        score = shiftplug.Score(**json.loads(file.read_text())["score"][0])
        return f"{score.accuracy:.1f}" + ("" if score.std is None else f" ± {score.std:.1f}")

    def file(self, *parts: object) -> Path:
        return self.folder / re.sub(r"[^\w.-]", "_", "-".join(map(str, parts)))


def show(title: str, header: Sequence[str], rows: Sequence[Sequence[str]], budget: Budget) -> None:
    table = Table(*header, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    protocol = f"{budget.epochs} epochs without augmentation" if budget.epochs else "the paper's protocol"
    console = Console(markup=False, highlight=False, emoji=False, width=1000)
    console.print(f"{title}: test accuracy (%) of {budget.sets} x {budget.networks} networks, after {protocol}", table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=BUDGETS)
    parser.add_argument("--budget", choices=BUDGETS["main"], default="small", help="tiny only shows that it runs")
    parser.add_argument("--data", help="Names, or folders with a train and a test split; left out, the paper's")
    parser.add_argument("--root", help="Where named data sets are kept")
    parser.add_argument("--ipc", help="Left out, the budget's")
    parser.add_argument("--provider", default=PROVIDERS, help="The main table's columns")
    parser.add_argument("--arch", default=ARCHS, help="The cross table's rows and columns")
    parser.add_argument("--device")
    parser.add_argument("--out", type=Path, default=Path("dc-paper"))
    args = parser.parse_args()
    budget, providers, archs = BUDGETS[args.table][args.budget], args.provider.split(","), args.arch.split(",")
    if not re.fullmatch(r"\d+(,\d+)*", args.ipc or budget.ipc):
        parser.error("--ipc takes whole numbers separated by commas")
    sizes = [int(ipc) for ipc in (args.ipc or budget.ipc).split(",")]

    found = []
    for name in (args.data or DATA[args.table]).split(","):
        try:
            found.append(Cells(name, budget, args))
        except shiftplug.ShiftplugError as error:
            print(f"warning: the table leaves out {name}: {error}", file=sys.stderr)
    if not found:
        raise shiftplug.ShiftplugError("there is no data to make a table of")

    if args.table == "main":
        rows = [
            [cells.name, str(ipc), *(cells.accuracy(provider, ipc) for provider in providers), cells.accuracy("whole")]
            for cells in found
            for ipc in sizes
        ]
        show("ConvNet", ["data", "ipc", *providers, f"whole, {budget.whole_epochs} epochs"], rows, budget)
        plot, results = args.out / f"main-{args.budget}.png", [file for cells in found for file in cells.results]
        report = ["report", *results, "--plot", plot, "--json", plot.with_suffix(".json"), "--overwrite"]
        subprocess.run([sys.executable, "-m", "shiftplug", *report], check=True, stdout=subprocess.DEVNULL)
        print(f"Accuracy against ipc: {plot}")
        return
    for cells in found:
        for ipc in sizes:
            rows = [[row, *(cells.accuracy("dc", ipc, row, column) for column in archs)] for row in archs]
            show(f"{cells.name}, ipc {ipc}", ["matched on \\ scored on", *archs], rows, budget)


if __name__ == "__main__":
    try:
        main()
    except shiftplug.ShiftplugError as error:
        sys.exit(f"error: {error}")
