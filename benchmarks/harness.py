"""What `evaluate` costs beyond the method: its time over a bare loop, and its memory as domains are added.

python benchmarks/harness.py --model SPEC --checkpoint F --mean M --std S --data $D/cifar10
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping

import torch
from torch import Tensor

import shiftplug

TWO = "gaussian_noise,fog"


def bare_loop(method: shiftplug.Method, domains: Mapping[str, tuple[Tensor, Tensor]], batch_size: int) -> float:
    """The least that a host can do: the images are already floats in memory."""
    errors = []
    for images, labels in domains.values():
        predictions = torch.cat([method(batch).argmax(dim=1) for batch in images.split(batch_size)])
        errors.append(100 * float((predictions != labels).double().mean()))
    return statistics.fmean(errors)


def time_ratios(args: argparse.Namespace, name: str) -> list[float]:
    """The two take turns to go first. The harness reads its images from the cache of regenerated ones."""
    mean, std = ([float(number) for number in text.split(",")] for text in (args.mean, args.std))
    method = shiftplug.adapt(name, shiftplug.load_model(args.model, checkpoint=args.checkpoint, mean=mean, std=std))
    domains = shiftplug.load_domains(args.data, corrupt=TWO)
    held = {key: (data.batch(torch.arange(args.limit)), data.labels[: args.limit]) for key, data in domains.items()}
    loops = [
        lambda: bare_loop(method, held, args.batch_size),
        lambda: shiftplug.evaluate(method, domains, batch_size=args.batch_size, limit=args.limit).mean_error,
    ]
    ratios = []
    for repeat in range(args.repeats + 1):
        seconds, errors = [0.0, 0.0], [0.0, 0.0]
        for index in (repeat % 2, 1 - repeat % 2):
            method.reset()
            started = time.perf_counter()
            errors[index] = loops[index]()
            seconds[index] = time.perf_counter() - started
        if abs(errors[0] - errors[1]) > 1e-6:
            sys.exit(f"the two loops disagree, {errors}; use an array whose classes are mixed")
        ratios.append(seconds[1] / seconds[0])
    return ratios[1:]  # the first warms up


def peak_mb(args: argparse.Namespace, corruptions: str) -> float:
    """Of the whole command, as the system counts it."""
    flags = [f"--{key}={getattr(args, key)}" for key in ("model", "checkpoint", "mean", "std", "data")]
    command = [sys.executable, "-m", "shiftplug", "evaluate", "--method=norm", "--device=cpu", *flags]
    child = subprocess.Popen([*command, f"--corrupt={corruptions}"], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit("the command failed")
    return usage.ru_maxrss * 1024 / 1e6  # Linux counts KiB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag in ("--model", "--checkpoint", "--mean", "--std", "--data"):
        parser.add_argument(flag, required=True)
    parser.add_argument("--methods", default="source,tent,vdp")
    parser.add_argument("--batch-size", type=int, default=100)
    parser.add_argument("--limit", type=int, default=1000, help="images of each domain to time; memory takes them all")
    parser.add_argument("--repeats", type=int, default=10)
    args = parser.parse_args()

    # Memory first: a child's peak starts from its parent's size.
    two, fifteen = peak_mb(args, TWO), peak_mb(args, "all")
    print(f"peak memory: {two:.0f} MB over 2 corruptions, {fifteen:.0f} MB over 15; ratio {fifteen / two:.3f}")
    for name in args.methods.split(","):
        ratios = time_ratios(args, name)
        spread = f"from {min(ratios):.3f} to {max(ratios):.3f}"
        print(f"{name}: evaluate takes {statistics.median(ratios):.3f} times a bare loop ({spread})", flush=True)


if __name__ == "__main__":
    main()
