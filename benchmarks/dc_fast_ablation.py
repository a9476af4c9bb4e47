"""What each ingredient of `dc-fast` adds, on 3,000 held-out training images. The test split is never read.

python benchmarks/dc_fast_ablation.py mnist --root $SHIFTPLUG_TEST_DATA --augment crop-scale-rotate --epochs 1000
"""

import argparse

import torch

import shiftplug

HELD_OUT = 3000
VARIANTS = {
    "the whole recipe": {},
    "no matching: the start": {"iterations": 0},
    "without the trained match": {"trained": 0},
    "without the untrained match": {"untrained": 0},
    "without smoothing": {"smooth": 0},
    "from noise": {"init": "noise"},
    "on the full ConvNet": {"arch": "convnet"},
    "a new network at each step": {"outer": 1},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--root")
    parser.add_argument("--ipc", type=int, default=1)
    parser.add_argument("--steps", type=int, default=300, help="Of the images, in every variant")
    parser.add_argument("--augment", default="none")
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--networks", type=int, default=1)
    args = parser.parse_args()

    data = shiftplug.load_data(args.data, root=args.root)
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))
    held_out, train = ((data.images[rows], data.labels[rows]) for rows in order.tensor_split([HELD_OUT]))
    for name, changes in VARIANTS.items():
        options = {"iterations": args.steps // changes.get("outer", 2), "outer": 2} | changes
        small = shiftplug.provide("dc-fast", train, ipc=args.ipc, **options)
        score = shiftplug.score(small, held_out, networks=args.networks, augment=args.augment, epochs=args.epochs)
        print(f"| {name} | {score.accuracy:.1f} | {small.provenance['seconds']:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
