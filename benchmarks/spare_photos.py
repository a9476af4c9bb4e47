"""Copies the last photographs in playing order to a flat folder, so that calibration shares none with a short run.

python benchmarks/spare_photos.py $D/photos $D/spare
"""

import argparse
import shutil
from pathlib import Path

import shiftplug
from shiftplug.toolkit import seeded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()

    photos = shiftplug.load_data(args.photos)
    with seeded(0, 0):  # as evaluate shuffles them, with seed 0
        rows = photos.order()[-64:]
    args.out.mkdir(parents=True, exist_ok=True)
    for row in rows.tolist():
        shutil.copy(args.photos / photos.files[row], args.out)


if __name__ == "__main__":
    main()
