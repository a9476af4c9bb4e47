"""Makes a `dc-fast` set between two timed steps of the plain loop, which are extrapolated to 1,000 iterations.

python benchmarks/dc_fast.py $SHIFTPLUG_TEST_DATA/cifar10 --ipc 10 --out fast-10.safetensors
"""

import argparse
import time

import torch

import plain_dc
import shiftplug
from shiftplug.toolkit import normalize

# The steps on a network, and the mean epochs after one: at ipc 10, nine of the ten are followed by 50.
SCHEDULES = {1: (1, 0), 10: (10, 45)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="CIFAR-10, MNIST or Fashion-MNIST")
    parser.add_argument("--root")
    parser.add_argument("--ipc", type=int, choices=SCHEDULES, default=1)
    parser.add_argument("--out", required=True)
    parser.add_argument("-o", action="append", default=[], metavar="KEY=VALUE", help="An option of dc-fast")
    args = parser.parse_args()

    train, (outer, inner) = shiftplug.load_data(args.data, root=args.root), SCHEDULES[args.ipc]
    data = shiftplug.ClassImages(train)
    real = [normalize(data.sample(label, 256), data.mean, data.std) for label in range(len(data))]
    plain_dc.outer_step([images[:8] for images in real], 1, 1)  # warms up

    def plain() -> float:
        started = time.perf_counter()
        plain_dc.outer_step(real, args.ipc, inner)
        return time.perf_counter() - started

    before, started = plain(), time.perf_counter()
    small = shiftplug.provide("dc-fast", train, ipc=args.ipc, device="cpu", **dict(o.split("=", 1) for o in args.o))
    seconds = time.perf_counter() - started
    small.save(args.out)
    after = plain()

    print(f"{args.data}, ipc {args.ipc}; {torch.get_num_threads()} threads; torch {torch.__version__}", *args.o)
    print(f"dc-fast: {seconds:.0f} s; a plain step: {before:.1f} s before, {after:.1f} s after")
    print(f"speed-up over the quicker: {1000 * outer * min(before, after) / seconds:.0f}")


if __name__ == "__main__":
    main()
