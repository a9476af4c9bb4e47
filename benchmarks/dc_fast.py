"""Makes a `dc-fast` set with an earlier commit of this repository, and then with the working tree, and times both.

python benchmarks/dc_fast.py $D/cifar10 --ipc 10 --beside 33397c6 --out fast-10.safetensors
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import shiftplug

ROOT = Path(__file__).resolve().parents[1]


def seconds_with(tree: Path, arguments: list[str], out: Path) -> float:
    path = {"PYTHONPATH": os.pathsep.join(map(str, (tree, tree / "integrations")))}
    command = [sys.executable, "-P", "-m", "shiftplug", "condense", "--device=cpu", *arguments, f"--out={out}"]
    subprocess.run(command, env=os.environ | path, stdout=subprocess.DEVNULL, check=True)
    return shiftplug.CondensedSet.load(out).provenance["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to `shiftplug condense`.")
    parser.add_argument("data")
    parser.add_argument("--beside", required=True, metavar="COMMIT")
    parser.add_argument("--out", type=Path, required=True)
    args, others = parser.parse_known_args()

    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", args.beside, "integrations", "plugin_dc"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        before = seconds_with(Path(folder), [f"--data={args.data}", *others], Path(folder, "set.safetensors"))
    now = seconds_with(ROOT, [f"--data={args.data}", *others], args.out)
    print(f"{args.beside}: {before:.1f} s; now: {now:.1f} s; speed-up: {before / now:.2f}")


if __name__ == "__main__":
    main()
