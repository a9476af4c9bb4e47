"""What each ingredient of `dc-fast` or `dc-plus` adds, on 3,000 held-out training images. No test image is read.

python benchmarks/dc_ablation.py dc-plus $D/cifar10 --ipc 10 --arch convnet-narrow
"""

import argparse
import functools
from typing import Any

import torch

import shiftplug
from shiftplug.toolkit import may_flip

HELD_OUT = 3000
VARIANTS: dict[str, dict[str, dict[str, Any]]] = {
    "dc-fast": {
        "the whole recipe": {},
        "no matching: the start": {"iterations": 0},
        "without the trained match": {"trained": 0},
        "without the untrained match": {"untrained": 0},
        "without smoothing": {"smooth": 0},
        "from noise": {"init": "noise"},
        "on the full ConvNet": {"arch": "convnet"},
        "a new network at each iteration": {"reuse": 1},
    },
    "dc-plus": {
        "the whole recipe": {},
        "no learning: the start": {"iterations": 0},
        "a new network at each iteration": {"reuse": 1},
        "without whitening": {"whiten": False},
        "on untrained networks": {"networks": 0},
        "on trained networks": {"networks": 4},
        "without mean features": {"means": 0},
        "with mean features": {"means": 1},
        "without flips": {"flip": False},
        "with soft labels": {"soft_labels": True},
    },
}
TRAININGS = {"dc-fast": {}, "dc-plus": {"trained with DSA": "dsa", "trained without augmentation": "none"}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("provider", choices=VARIANTS)
    parser.add_argument("data")
    parser.add_argument("--root")
    parser.add_argument("--ipc", type=int, default=1)
    parser.add_argument("--steps", type=int, default=300, help="Of the images, in every variant")
    parser.add_argument("--arch", default="convnet")
    parser.add_argument("--augment")
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--networks", type=int, default=1)
    parser.add_argument("--only", default="", metavar="TEXT", help="The variants whose names have this")
    args = parser.parse_args()

    data = shiftplug.load_data(args.data, root=args.root)
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))
    held_out, train = ((data.images[rows], data.labels[rows]) for rows in order.tensor_split([HELD_OUT]))
    usual = {"flip": may_flip(data.classes)} if args.provider == "dc-plus" else {"outer": 2}
    score = functools.partial(
        shiftplug.score, test=held_out, arch=args.arch, networks=args.networks, epochs=args.epochs
    )

    whole = None
    for name, changes in VARIANTS[args.provider].items():
        if whole is not None and changes.items() <= whole.provenance["options"].items():
            continue  # it is the default at this size
        if changes and args.only not in name:
            continue
        options = usual | changes
        options = {"iterations": args.steps // options.get("outer", 1)} | options
        small = shiftplug.provide(args.provider, train, ipc=args.ipc, **options)
        whole = whole or small
        print(f"| {name} | {score(small, augment=args.augment).accuracy:.1f} | {small.provenance['seconds']:.0f} s |")
    for name, augment in TRAININGS[args.provider].items():
        if args.only in name and augment != whole.provenance["training"]["augment"]:
            print(f"| {name} | {score(whole, augment=augment).accuracy:.1f} | |", flush=True)


if __name__ == "__main__":
    main()
