"""Writes the stream that defaults are chosen on: the reference stream's corruptions, on training images.

python benchmarks/tuning_stream.py ../shared/prepare_data.py $SHIFTPLUG_TEST_DATA/tuning
"""

import argparse
import runpy
from pathlib import Path

import numpy as np


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("script", help="the reference data's prepare_data.py")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()

    reference = runpy.run_path(args.script)
    images, labels = reference["read_cifar10"]("train")
    rng = np.random.default_rng(1)
    args.out.mkdir(parents=True, exist_ok=True)
    for index, corrupt in enumerate(reference["STREAM"]):
        rows = (np.arange(2000) + index * 2000) % 10_000  # as the reference stream walks the test images
        corrupted = reference["to_bytes"](corrupt(images[rows] / 255, rng))
        np.savez(args.out / f"{index + 1}_{corrupt.__name__}.npz", images=corrupted, labels=labels[rows])


if __name__ == "__main__":
    main()
