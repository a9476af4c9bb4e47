"""Times every feature through each interface, as a ratio to a floor. Each job is a process, and so is each floor."""

import os
import re
import shutil
import subprocess
import sys
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

SMALL, LARGE = 30, 300  # images, or frames
MODEL = "timm:resnet18.a1_in1k"
OWN_MODEL = f"{Path(__file__).with_name('models.py')}:ResNet20"


class Row(NamedTuple):
    feature: str
    through: str
    job: str  # a function of `jobs.py`; or for the command line, its arguments
    floors: str  # functions of `floors.py`. The slowest one counts.
    sizes: tuple[int, ...] = (SMALL, LARGE)


class Cost(NamedTuple):
    seconds: float
    megabytes: float


COMMAND = "Command"
SOURCE = f"--method source --model {MODEL}"
PREDICT = f"predict {SOURCE} --out out/rows.csv"
CONDENSE = "condense --provider dc --data photos --size 32 --ipc 1 -o iterations=2 --out out/set"
ONE_FRAME = "predict --method source --data ../frame.jpg --out out/rows.csv"
ROWS = [
    Row("`predict`, JPEGs", COMMAND, f"{PREDICT} --data photos", "model,jpegs"),
    Row("`predict`, JPEGs", "Python", "predict_photos", "model,jpegs"),
    Row("`predict`, 1080p", COMMAND, f"{PREDICT} --data video.mp4", "model,video"),
    Row("`predict`, 1080p", "Python", "predict_video", "model,video"),
    Row("`predict`, one frame, own model", COMMAND, f"{ONE_FRAME} --model {OWN_MODEL} --size 32", "torch", (SMALL,)),
    Row("`predict`, one frame, ONNX", COMMAND, f"{ONE_FRAME} --model ../model.onnx", "torch", (SMALL,)),
    Row("`predict`, one frame, timm", COMMAND, f"{ONE_FRAME} --model {MODEL}", "torch", (SMALL,)),
    Row("`predict` with the drift report", "Python", "drift_report", "model,jpegs"),
    Row("`evaluate`", COMMAND, f"evaluate {SOURCE} --data photos --batch-size 16", "model,jpegs"),
    Row("`evaluate`", "Python", "evaluate", "model,jpegs"),
    Row("`evaluate`", "Lightning", "lightning_test", "model,jpegs"),
    Row("`pick`", COMMAND, f"pick --model {MODEL} --data photos --count 8 --out out/picked", "model,jpegs"),
    Row("`pick`", "Python", "pick", "model,jpegs"),
    Row("Settled `vdp-plus`", "Python", "settled", "model_by_frame"),
    Row("Settled `vdp-plus`", "`Live`", "live", "model_by_frame"),
    Row("Frozen `vdp-plus`", "Python", "frozen", "model_by_frame"),
    Row("Frozen `vdp-plus`", "ONNX Runtime", "frozen_onnx", "onnx_by_frame"),
    Row("`freeze`", COMMAND, f"freeze ../night.state --model {MODEL} --out out/frozen.onnx", "onnx_export", (SMALL,)),
    Row("`condense` with `dc`", COMMAND, CONDENSE, "dc"),
    Row("`condense` with `dc`", "Python", "condense", "dc"),
    Row("`condense` with `dc`", "Lightning", "lightning_condense", "dc"),
    Row("`score`", COMMAND, "score set.safetensors --data arrays.npz --epochs 4 --networks 1", "training"),
    Row("`score`", "Python", "score", "training"),
    Row("`export`", COMMAND, "export set.safetensors --format imagefolder --out out/set", "pngs"),
    Row("`export`", "Python", "export", "pngs"),
    Row("Reading class folders", "Python", "read_folders", "jpegs"),
    Row("Reading a CSV of labels", "Python", "read_csv", "jpegs"),
    Row("Reading parquet", "Python", "read_parquet", "jpegs"),
    Row("`report`", COMMAND, "report results.json", "torch"),
]  # fmt: skip


def run(arguments: list[str], folder: Path, threads: int) -> Cost:
    """Of a Python process in `folder`. Its seconds are those that it prints, or else all of them."""
    shutil.rmtree(folder / "out", ignore_errors=True)
    (folder / "out").mkdir(parents=True)
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])]))
    environment = os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}
    with (log := folder / "log").open("w") as file:
        started = time.perf_counter()
        child = subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environment, stdout=file, stderr=file)
        _, status, usage = os.wait4(child.pid, 0)
        whole = time.perf_counter() - started
    if status:
        sys.exit(log.read_text())
    timed = re.search(r"^timed (.*)", log.read_text(), re.MULTILINE)
    return Cost(float(timed[1]) if timed else whole, usage.ru_maxrss * 1024 / 1e6)  # Linux counts KiB


def main(photos: Path, *, only: str = "", threads: int = 1, repeats: int = 1, out: Path = Path("speed-inputs")) -> None:
    """Each feature's time over its floor's, and its peak memory, on a small input and on ten times as much.

    Args:
        photos: Ten folders of 30 photographs or more, named by WordNet id, such as Imagewoof's.
        only: Run the rows whose feature or interface has this text.
        threads: PyTorch's and ONNX Runtime's. Leave a core free for decoding.
        repeats: The quickest of this many runs counts.
        out: The inputs are made there once, and kept.
    """
    if not (out / "made").exists():
        run(["-c", f"import benchmarks.inputs as i; i.make({str(photos.absolute())!r})"], out, threads)
        (out / "made").touch()

    @cache
    def cost(job: str, size: int, whole: bool) -> Cost:
        code = "from benchmarks import floors" + ", jobs" * job.startswith("jobs.")
        code += f"; {job}()()" if whole else f"; floors.timed({job})"
        arguments = ["-m", "shiftplug", *job.split()] if " " in job else ["-c", code]
        return min(run(arguments, out / str(size), threads) for _ in range(repeats))

    print(f"| Feature | Through | Floor | Ratio at {SMALL} | At {LARGE} | Seconds | Peak MB |")
    print("|---|---|---|--:|--:|--:|--:|")
    for row in (row for row in ROWS if only in f"{row.feature} {row.through}"):
        is_command, ratios, costs = row.through == COMMAND, [], []
        for size in row.sizes:
            floor, name = max((cost(f"floors.{name}", size, is_command), name) for name in row.floors.split(","))
            costs.append(ours := cost(row.job if is_command else f"jobs.{row.job}", size, is_command))
            ratios.append(f"{ours.seconds / floor.seconds:.2f}")
        seconds = ", ".join(f"{each.seconds:.2f}" for each in costs)
        megabytes = ", ".join(f"{each.megabytes:.0f}" for each in costs)
        cells = [row.feature, row.through, f"`{name}`", *[*ratios, ""][:2], seconds, megabytes]
        print(f"| {' | '.join(cells)} |", flush=True)
