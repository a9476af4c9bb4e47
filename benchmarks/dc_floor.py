"""The time of `dc-fast`, `dc-plus` and `score` on a CPU, over that of their convolutions as one large matrix product.

python benchmarks/dc_floor.py

The images are generated, in CIFAR-10's shape. "Direct" counts a convolution's own multiplications, and "Winograd" the
fewer that our passes make. Neither counts the norms, the last layer, the augmentation or the optimizer.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

import shiftplug
from dc_step import product_rate

NARROW, WIDE = (32, 64, 128), (128, 128, 128)
Work = list[tuple[tuple[int, int, int], int, int, int]]  # widths; images with no gradient, the images', the weights'


def flop(work: Work, winograd: bool) -> float:
    total = 0.0
    for (a, b, c), forward, to_images, to_weights in work:
        first, rest = 18 * 3 * a * 32**2, 18 * (a * b * 16**2 + b * c * 8**2) / (4 if winograd else 1)
        total += (forward + 2 * to_images) * (first + rest) + to_weights * (2 * first + 3 * rest)
    return total


def seconds_a_step(job: Callable[..., object], steps: int, ticks: int) -> float:
    """The median, without the first step. A step reports its progress `ticks` times."""
    times: list[float] = []
    job(progress=lambda *_: times.append(time.perf_counter()))
    return statistics.median(torch.tensor(times[: steps * ticks : ticks], dtype=torch.float64).diff().tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    steps = parser.parse_args().steps
    data = torch.rand(1000, 3, 32, 32), torch.arange(10).repeat(100)
    fast = partial(shiftplug.provide, "dc-fast", data, iterations=steps, device="cpu")
    plus = partial(shiftplug.provide, "dc-plus", data, iterations=steps, flip=True, device="cpu")
    score = partial(shiftplug.score, test=data, epochs=steps, limit=10, device="cpu")
    cases: dict[str, tuple[Callable[..., object], int, Work]] = {
        "dc-fast, ipc 1": (partial(fast, ipc=1), 2, [(NARROW, 320, 20, 0)]),
        "dc-fast, ipc 10": (partial(fast, ipc=10), 2, [(NARROW, 320, 200, 0)]),
        "dc-plus, ipc 1": (partial(plus, ipc=1), 1, [(NARROW, 600, 10, 0)]),
        "dc-plus, ipc 10": (partial(plus, ipc=10), 1, [(NARROW, 600, 200, 100)]),
        "dc-plus, ipc 50": (partial(plus, ipc=50), 1, [(NARROW, 600, 500, 200)]),
    }
    for ipc in (1, 10):
        small = shiftplug.provide("random", data, ipc=ipc)
        cases[f"score, ipc {ipc}"] = partial(score, small), 1, [(WIDE, 0, 0, 10 * ipc)]

    print(f"{torch.get_num_threads()} threads\n| | ms a step | Over direct | Over Winograd |\n|---|--:|--:|--:|")
    for name, (job, ticks, work) in cases.items():
        seconds, rate = seconds_a_step(job, steps, ticks), product_rate("cpu")
        direct, winograd = (seconds * rate / flop(work, each) for each in (False, True))
        print(f"| {name} | {1000 * seconds:.0f} | {direct:.2f} | {winograd:.2f} |", flush=True)


if __name__ == "__main__":
    main()
