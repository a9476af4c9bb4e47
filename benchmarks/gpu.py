"""Speed and peak memory on one device, without data; and the run of `make gpu`, which fits in nine minutes."""

import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen, TimeoutExpired
from typing import Literal, NamedTuple

import psutil
import timm
import torch

import shiftplug
from shiftplug.toolkit import build_network, seeded

METHODS = ("source", "norm", "pseudo-label", "tent", "cotta", "roid", "vdp", "vdp-plus")
CLASS_BY_CLASS = {"batched": False}
PROVIDERS = {
    "dc, class by class": ("dc", CLASS_BY_CLASS),
    "dc": ("dc", {}),
    "dc, amp": ("dc", {"amp": True}),
    "dc on resnet18, class by class": ("dc", CLASS_BY_CLASS | {"arch": "resnet18"}),
    "dc on resnet18": ("dc", {"arch": "resnet18"}),
    "dsa": ("dsa", {}),
    "dc-fast": ("dc-fast", {"outer": 1}),
    "dc-plus": ("dc-plus", {}),
    "dc-pretrained, at 224 pixels": ("dc-pretrained", {"real_images": 2, "view_images": 2}),
}


def method_steps(name: str, device: str, steps: int, count: int, tick: Callable[[], None]) -> None:
    """A ResNet-18 with random weights, on batches of noise: a measure of speed, and not of accuracy."""
    with seeded(0):
        method = shiftplug.adapt(name, build_network("resnet18-bn", (3, 32, 32), 10).eval()).to(device)
        images = torch.rand(count, 3, 32, 32).to(device)
    for _ in range(steps + 1):
        method(images)
        tick()


def provider_steps(name: str, device: str, steps: int, count: int, tick: Callable[[], None]) -> None:
    with seeded(0):
        data = torch.rand(10 * count, 3, 32, 32), torch.arange(10).repeat(count)
        provider, options = PROVIDERS[name]
        if provider == "dc-pretrained":  # random weights are as quick, and need no download
            options = options | {"backbone": timm.create_model("resnet18")}
    run = {"ipc": 1, "iterations": steps + 1, "device": device, "progress": lambda done, total: tick()}
    shiftplug.provide(provider, data, **run, **options)


def measure(work: Callable[[Callable[[], None]], None], device: torch.device) -> tuple[float, str]:
    """The seconds a step, without the first; and the peak memory, where the device tells it."""
    times: list[float] = []

    def tick() -> None:
        torch.zeros(1, device=device).item()  # waits for a GPU
        times.append(time.perf_counter())

    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    work(tick)
    peak = f"{torch.cuda.max_memory_allocated(device) / 1e9:.2f}" if device.type == "cuda" else ""
    return (times[-1] - times[0]) / (len(times) - 1), peak


def device_speed(
    what: Literal["methods", "providers"], *, device: str = "cpu", steps: int = 20, images: int = 256
) -> None:
    """A step of each method or provider, as ratios in one run. --images are those of a batch, or of each class."""
    names, work = (METHODS, method_steps) if what == "methods" else (PROVIDERS, provider_steps)
    print("| | Seconds a step | Ratio to the first row | Peak GB |\n|---|--:|--:|--:|")
    first = None
    for name in names:
        seconds, peak = measure(partial(work, name, device, steps, images), torch.device(device))
        first = first or seconds
        print(f"| {name} | {seconds:.4f} | {seconds / first:.2f} | {peak} |", flush=True)


class Job(NamedTuple):
    title: str
    arguments: Sequence[str]  # of Python
    seconds: float


JOBS = [
    Job("Methods", ["-m", "benchmarks", "device", "methods", "--device", "cuda"], 90),
    Job("Providers", ["-m", "benchmarks", "device", "providers", "--device", "cuda"], 120),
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


def main(*, out: Path = Path("gpu-results.md")) -> None:
    """Run the CUDA tests and the device benchmarks, each under a time limit, and write what they print to a file."""
    if not torch.cuda.is_available():
        sys.exit("this needs a CUDA GPU, and PyTorch finds none")
    sys.exit(0 if write_report(JOBS, f"{torch.cuda.get_device_name()}, torch {torch.__version__}", out) else 1)
