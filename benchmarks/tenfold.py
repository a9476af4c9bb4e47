"""The image-folder and condensed-set jobs at a usual size and at ten times it: each command's time and peak memory.

python benchmarks/tenfold.py

The images are generated 64 x 64 JPEGs in ten classes. A job is linear if it takes no more than ten times as long.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

IMAGES, IPC = 5_000, 50  # the usual size
NET = """from torch import nn
def net():
    return nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.BatchNorm2d(16), nn.ReLU(), nn.Flatten(), nn.Linear(4096, 10))
"""
JOBS = {
    "`evaluate` of `tent` on the folder": "evaluate --method tent --model ../net.py:net --data photos",
    "`condense` of the folder, `ipc` 1": "condense --data photos --size 32 --ipc 1 -o iterations=10 --out one",
    "`condense` of a set, 3 iterations": "condense --data photos --size 32 --ipc {ipc} -o iterations=3 --out set",
    "`export` of it as images": "export set --format imagefolder",
    "`export` of it as `dc`": "export set --format dc",
    "`score` of it, 2 epochs": "score set --data photos --limit 500 --epochs 2",
}


def write_photos(folder: Path, count: int) -> None:
    generator = np.random.default_rng(0)
    for index in range(count):
        (own := folder / str(index % 10)).mkdir(parents=True, exist_ok=True)
        blobs = Image.fromarray(generator.integers(256, size=(8, 8, 3), dtype=np.uint8))
        blobs.resize((64, 64)).save(own / f"{index}.jpg")


def measure(command: str, folder: Path) -> tuple[float, float]:
    """Seconds, and the process's peak memory in GB."""
    started, arguments = time.monotonic(), [sys.executable, "-m", "shiftplug", *command.split()]
    with (folder / "log").open("w") as log:
        _, status, usage = os.wait4(subprocess.Popen(arguments, cwd=folder, stdout=log, stderr=log).pid, 0)
    if status:
        sys.exit((folder / "log").read_text())
    return time.monotonic() - started, usage.ru_maxrss * 1024 / 1e9  # KiB on Linux


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "net.py").write_text(NET)
        for times in (1, 10):
            write_photos(Path(scratch, str(times), "photos"), times * IMAGES)
        for job, command in JOBS.items():
            (seconds, peak), (more, higher) = (
                measure(command.format(ipc=times * IPC), Path(scratch, str(times))) for times in (1, 10)
            )
            print(
                f"| {job} | {seconds:.1f}, {more:.1f} | {more / seconds:.1f} | {peak:.2f}, {higher:.2f} |", flush=True
            )


if __name__ == "__main__":
    main()
