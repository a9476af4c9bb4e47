"""How `dc`'s time and memory grow with the classes and with the set, on random images of CIFAR's shape at ipc 1.

python benchmarks/dc_scale.py
"""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import shiftplug

SIZES = [(10, 500), (100, 500), (10, 5_000), (10, 50_000)]  # classes, and images in each


def write(path: Path, classes: int, each: int) -> None:
    images = np.random.default_rng(0).integers(256, size=(classes * each, 32, 32, 3), dtype=np.uint8)
    np.savez(path, images=images, labels=np.arange(len(images)) % classes)


def measure(path: Path) -> tuple[float, float]:
    """Seconds for an iteration once warm, and the process's peak memory in GB."""
    times: list[float] = []
    data = shiftplug.load_data(path)
    shiftplug.provide("dc", data, ipc=1, iterations=3, device="cpu", progress=lambda *_: times.append(time.monotonic()))
    return (times[-1] - times[0]) / 2, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # KiB on Linux


def main() -> None:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as anew:
        path = Path(folder, "set.npz")
        for classes, each in SIZES:
            anew.submit(write, path, classes, each).result()
            seconds, peak = anew.submit(measure, path).result()
            print(
                f"{classes} classes, {classes * each:,} images, {path.stat().st_size / 1e9:.2f} GB: "
                f"{seconds / classes:.3f} s an iteration for each class, peak {peak:.2f} GB",
                flush=True,
            )


if __name__ == "__main__":
    main()
