"""The time and peak memory of `dc-pretrained` at ipc 1, on a folder of classes and on ten copies of each of its images.

python benchmarks/dc_pretrained.py $D/imagewoof/train
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from tenfold import measure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="A folder of class folders")
    files = sorted(parser.parse_args().data.glob("*/*"))

    print("| Real images | Seconds | Peak GB |\n|--:|--:|--:|")
    for copies in (1, 10):
        with tempfile.TemporaryDirectory() as scratch:
            for file in files:
                (own := Path(scratch, "photos", file.parent.name)).mkdir(parents=True, exist_ok=True)
                for copy in range(copies):
                    shutil.copy(file, own / f"{copy}-{file.name}")
            seconds, peak = measure("condense --provider dc-pretrained --data photos --ipc 1 --out set", Path(scratch))
        print(f"| {copies * len(files):,} | {seconds:.0f} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()
