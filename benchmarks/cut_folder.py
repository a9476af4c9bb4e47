"""Copies a few images of each class folder, drawn at random, and makes them no larger than is needed.

python benchmarks/cut_folder.py imagewoof2/train $D/imagewoof/train --per-class 150 --side 160
"""

import argparse
import random
from pathlib import Path

from PIL import Image, ImageOps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--per-class", type=int, required=True)
    parser.add_argument("--skip", type=int, default=0, help="images of each class that an earlier cut has taken")
    parser.add_argument("--side", type=int, help="the most pixels of the shorter side")
    args = parser.parse_args()

    for folder in sorted(filter(Path.is_dir, args.source.iterdir())):
        files = sorted(folder.glob("[!.]*.*"))
        random.Random(0).shuffle(files)
        (args.out / folder.name).mkdir(parents=True, exist_ok=True)
        for file in files[args.skip : args.skip + args.per_class]:
            image = Image.open(file).convert("RGB")
            if args.side and min(image.size) > args.side:
                image = ImageOps.cover(image, (args.side, args.side), Image.Resampling.BICUBIC)
            image.save(args.out / folder.name / f"{file.stem}.png")


if __name__ == "__main__":
    main()
