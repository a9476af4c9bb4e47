"""Time and accuracy of condensation in the working tree, beside an earlier commit. Times are CPU time on one thread.

python benchmarks/dc_table.py $D/cifar10 --beside 1495b17 --out table

Each job is a process of its own. Its result stays in `--out`, so the same command continues an interrupted run. The
earlier commit scores the sets of both sides, so only the sets differ.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import plain_dc
import shiftplug
from shiftplug.toolkit import normalize

ROOT = Path(__file__).resolve().parents[1]
CASES = [("dc-fast", 1), ("dc-plus", 1), ("dc-fast", 10), ("dc-plus", 10)]


def condense(data: str, provider: str, ipc: int, seed: int, out: str) -> float:
    train = shiftplug.load_data(data)
    warm_up = torch.rand(20, 3, 32, 32), torch.arange(2).repeat(10)  # imports, and any compiling of C, are not timed
    shiftplug.provide("dc-fast", warm_up, ipc=2, iterations=1, device="cpu")
    started = time.process_time()
    small = shiftplug.provide(provider, train, ipc=ipc, seed=seed, device="cpu")
    seconds = time.process_time() - started
    small.save(out)
    return seconds


def accuracy(data: str, path: str, networks: int) -> float:
    test = shiftplug.load_data(data, split="test")
    return shiftplug.score(shiftplug.CondensedSet.load(path), test, networks=networks, device="cpu").accuracy


def score_step(data: str) -> float:
    """The seconds of a training step on 100 images."""
    train, times = shiftplug.load_data(data), []
    small, test = shiftplug.provide("random", train, ipc=10), shiftplug.load_data(data, split="test")
    shiftplug.score(
        small, test, epochs=20, limit=10, device="cpu", progress=lambda *_: times.append(time.process_time())
    )
    return statistics.median(torch.tensor(times[:20], dtype=torch.float64).diff().tolist())


def dc_step(data: str, repeats: int = 3) -> float:
    """A step of `dc` at ipc 1 over one of the plain loop. They take turns, and the first turn warms up."""
    train = shiftplug.load_data(data)
    classes = shiftplug.ClassImages(train)
    real = [normalize(classes.images(label), classes.mean, classes.std) for label in range(len(classes))]
    started, ratios = time.process_time(), []

    def take_turns(done: int, total: int) -> None:
        nonlocal started
        ended = time.process_time()
        plain_dc.outer_step(real, ipc=1, inner=0)
        ratios.append((ended - started) / (time.process_time() - ended))
        started = time.process_time()

    shiftplug.provide("dc", train, ipc=1, iterations=repeats + 1, device="cpu", progress=take_turns)
    return statistics.median(ratios[1:])


def run(tree: Path, result: Path, job: str, *arguments: object) -> float:
    """Call one of the functions above with the shiftplug of `tree`, unless `result` already has its value."""
    if not result.exists():
        path = os.pathsep.join(map(str, (tree, tree / "integrations", ROOT / "benchmarks")))
        command = [sys.executable, "-P", "-c", f"import dc_table; print(dc_table.{job}(*{arguments!r}))"]
        result.write_bytes(
            subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"})
        )
    return float(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="CIFAR-10")
    parser.add_argument("--beside", required=True, metavar="COMMIT")
    parser.add_argument("--out", type=Path, required=True, help="A folder for the sets and the results")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--networks", type=int, default=3, help="That each set is scored with")
    args = parser.parse_args()
    data, out = args.data, args.out / f"{args.beside}-seed{args.seed}"
    out.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", args.beside], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        trees = {"before": Path(folder), "now": ROOT}

        print("| | Seconds before | Now | Ratio | Accuracy before | Now |\n|---|--:|--:|--:|--:|--:|")
        for provider, ipc in CASES:
            seconds, scores = [], []
            for side, tree in trees.items():
                name = f"{out}/{provider}-{ipc}-{side}"
                seconds.append(run(tree, Path(f"{name}.seconds"), "condense", data, provider, ipc, args.seed, name))
                scored = Path(f"{name}.accuracy{args.networks}")
                scores.append(run(trees["before"], scored, "accuracy", data, name, args.networks))
            times = f"{seconds[0]:.1f} | {seconds[1]:.1f} | {seconds[1] / seconds[0]:.2f}"
            print(f"| {provider}, ipc {ipc} | {times} | {scores[0]:.1f} | {scores[1]:.1f} |", flush=True)

        before, now = (run(tree, out / f"score-{side}", "score_step", data) for side, tree in trees.items())
        print(f"| A step of score | {before:.3f} | {now:.3f} | {now / before:.2f} | | |\n")
        before, now = (run(tree, out / f"dc-{side}", "dc_step", data) for side, tree in trees.items())
        print(f"A step of dc over one of the plain loop: {before:.2f} before, and {now:.2f} now")


if __name__ == "__main__":
    main()
