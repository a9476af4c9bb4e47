"""A table of labels and a parquet file, at a usual size and at ten times it: the time and peak memory of reading each.

python benchmarks/large_tables.py

The table names one small image many times over, by hard links and without endings. The parquet file has one row group
of noise images, 12 kB each, and every image is decoded in shuffled order.
"""

import io
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

ROWS, IMAGES = 100_000, 10_000  # the usual sizes
LINKS = 50_000  # to one file; ext4 allows 65,000


def write_table(folder: Path, count: int) -> Path:
    (folder / "images").mkdir()
    for row in range(count):
        if row % LINKS == 0:
            Image.new("RGB", (8, 8)).save(first := folder / f"images/{row}.png")
        else:
            os.link(first, folder / f"images/{row}.png")
    (folder / "labels.csv").write_text("id,label\n" + "".join(f"{row},class {row % 1000}\n" for row in range(count)))
    return folder


def write_parquet(folder: Path, count: int) -> Path:
    generator, images = np.random.default_rng(0), []
    for _ in range(count):
        Image.fromarray(generator.integers(256, size=(64, 64, 3), dtype=np.uint8)).save(file := io.BytesIO(), "BMP")
        images.append({"bytes": file.getvalue(), "path": None})
    pq.write_table(pa.table({"image": images, "label": np.arange(count) % 10}), folder / "train.parquet")
    return folder / "train.parquet"


def read(path: Path) -> tuple[float, float]:
    """Seconds, and the peak memory in GB above that of the imports."""
    from shiftplug import load_data

    before, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.monotonic()
    data = load_data(path)
    for row in np.random.default_rng(0).permutation(len(data)) if path.is_file() else ():
        data[row]
    return time.monotonic() - started, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024 / 1e9


def main() -> None:
    print("| Input | Rows | Seconds | Ratio | Peak GB added |\n|---|--:|--:|--:|--:|")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
        for name, write, usual in (("A CSV beside its images", write_table, ROWS), ("Parquet", write_parquet, IMAGES)):
            found = []
            for count in (usual, 10 * usual):
                with tempfile.TemporaryDirectory() as folder:
                    found.append(fresh.submit(read, fresh.submit(write, Path(folder), count).result()).result())
            (short, low), (long, high) = found
            sizes = f"{usual:,}; {10 * usual:,}"
            print(f"| {name} | {sizes} | {short:.1f}; {long:.1f} | {long / short:.1f} | {low:.2f}; {high:.2f} |")


if __name__ == "__main__":
    main()
