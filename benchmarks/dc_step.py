"""Times `dc`'s outer step beside the plain loop's, turn by turn in one process.

python benchmarks/dc_step.py $D/cifar10 --ipc 10 -o compile=true
"""

import argparse
import statistics
import time
from contextlib import suppress

import torch

import plain_dc
import shiftplug
from shiftplug.toolkit import normalize

GRADIENT_FLOP = 296e6  # the ConvNet's, for one CIFAR image, with direct convolutions


class EnoughError(Exception):
    """Ends the run before its last step, which trains nothing."""


def now(device: str) -> float:
    torch.zeros(1, device=device).item()  # waits for a GPU
    return time.perf_counter()


def product_rate(device: str) -> float:
    """FLOP a second, in a matrix product of the shape of the ConvNet's largest convolution."""
    a, b = torch.randn(4096, 1152, device=device), torch.randn(1152, 128, device=device)
    started = now(device)
    for _ in range(50):
        a @ b
    return 50 * 2 * a.numel() * 128 / (now(device) - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="CIFAR-10, as an .npz or a folder")
    parser.add_argument("--ipc", type=int, choices=(1, 10), default=1)
    parser.add_argument("--repeats", type=int, choices=range(1, 9), default=5)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("-o", action="append", default=[], metavar="KEY=VALUE", help="An option of dc")
    args = parser.parse_args()

    train, inner = shiftplug.load_data(args.data), 50 if args.ipc == 10 else 0
    data = shiftplug.ClassImages(train)
    real = [normalize(data.images(label), data.mean, data.std).to(args.device) for label in range(len(data))]
    flop = GRADIENT_FLOP * len(data) * (256 + inner * args.ipc)  # without the second-order pass
    times: dict[str, list[float]] = {"dc": [], "plain": [], "direct floor": []}
    started = now(args.device)

    def take_turns(done: int, total: int) -> None:
        nonlocal started
        ended = now(args.device)
        plain_dc.outer_step(real, args.ipc, inner)
        for name, seconds in zip(
            times, (ended - started, now(args.device) - ended, flop / product_rate(args.device)), strict=True
        ):
            times[name].append(seconds)
        if done > args.repeats:  # the first warms up
            raise EnoughError
        started = now(args.device)

    with suppress(EnoughError):
        options = dict(pair.split("=", 1) for pair in args.o)
        shiftplug.provide("dc", train, ipc=args.ipc, device=args.device, progress=take_turns, **options)

    ratios = [plain / tuned for plain, tuned in zip(times["plain"][1:], times["dc"][1:], strict=True)]
    print(f"{args.device}, {torch.get_num_threads()} threads; torch {torch.__version__}; ipc {args.ipc}", *args.o)
    for name, seconds in times.items():
        print(f"{name}: {statistics.median(seconds[1:]):.2f} s a step (median of {args.repeats})")
    print(f"speed-up: {statistics.median(ratios):.2f} (from {min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
