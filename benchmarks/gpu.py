"""Runs the CUDA tests and the device benchmarks, and writes all that they print to one file. `make gpu` calls this.

Each job has a time limit, and the limits add up to under nine minutes.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen, TimeoutExpired
from typing import NamedTuple

import psutil
import torch


class Job(NamedTuple):
    title: str
    arguments: Sequence[str]  # of Python
    seconds: float


JOBS = [
    Job("Methods", ["benchmarks/device_speed.py", "methods", "--device", "cuda"], 90),
    Job("Providers", ["benchmarks/device_speed.py", "providers", "--device", "cuda"], 120),
    Job("Tests", ["-m", "pytest", "-q", "--tb=short", "-m", "cuda and not slow", "-n", "4"], 300),
]


def run(job: Job) -> tuple[str, str]:
    """What became of it, and what it printed."""
    command, root = [sys.executable, "-u", *job.arguments], Path(__file__).parents[1]
    with Popen(command, cwd=root, stdout=PIPE, stderr=STDOUT, text=True, errors="replace") as process:
        try:
            printed, _ = process.communicate(timeout=job.seconds)
        except TimeoutExpired:
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                each.kill()
            return "stopped at its time limit", process.communicate()[0]
    return "failed" if process.returncode else "passed", printed


def write_report(jobs: Sequence[Job], heading: str, out: Path) -> bool:
    """Whether every job passed. The file grows job by job, so that a stop loses only the last."""
    text, passed = f"# {heading}\n", True
    for job in jobs:
        started = time.perf_counter()
        outcome, printed = run(job)
        title = f"{job.title}: {outcome}, after {time.perf_counter() - started:.0f} s"
        text += f"\n## {title}\n\n```\n$ python {' '.join(job.arguments)}\n{printed.rstrip()}\n```\n"
        out.write_text(text, encoding="utf-8")
        print(title, flush=True)
        passed &= outcome == "passed"
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default="gpu-results.md")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("this needs a CUDA GPU, and PyTorch finds none")
    sys.exit(0 if write_report(JOBS, f"{torch.cuda.get_device_name()}, torch {torch.__version__}", args.out) else 1)


if __name__ == "__main__":
    main()
