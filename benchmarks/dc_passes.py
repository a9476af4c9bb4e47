"""Times a batch's gradient and its logits on each network: plainly, tuned, and compiled. Training is made of these.

python benchmarks/dc_passes.py convnet:32 convnet:30 resnet18:32
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import nn

import shiftplug
from shiftplug.toolkit import Backprop, build_network

BATCH = 128


def speed_up(plain: Callable[[], object], *others: Callable[[], object], repeats: int) -> list[float]:
    """Each of `others` over `plain`, taking turns: the median ratio, after a round to warm up."""
    rounds = []
    for _ in range(repeats + 1):
        seconds = []
        for work in (plain, *others):
            started = time.perf_counter()
            work()
            seconds.append(time.perf_counter() - started)
        rounds.append([seconds[0] / each for each in seconds[1:]])
    return [statistics.median(ratios) for ratios in zip(*rounds[1:], strict=True)]


def compare(arch: str, side: int, repeats: int) -> str:
    network = build_network(arch, (3, side, side), 10).eval()
    stock = nn.Sequential(*(nn.AvgPool2d(2) if "Average" in type(layer).__name__ else layer for layer in network))
    images, labels = torch.randn(BATCH, 3, side, side), torch.randint(10, (BATCH,))
    tuned, compiled = speed_up(
        lambda: torch.autograd.grad(F.cross_entropy(stock(images), labels), list(stock.parameters())),
        lambda: Backprop().gradients(network, images, labels),
        lambda: Backprop(compile=True).gradients(network, images, labels),
        repeats=repeats,
    )
    with torch.no_grad():
        (tested,) = speed_up(lambda: stock(images), lambda: Backprop().logits(network, images), repeats=repeats)
    return (
        f"{arch}, side {side}: gradient {tuned:.2f}, compiled {compiled:.2f}, logits {tested:.2f} times plain's speed"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="+", metavar="ARCH:SIDE")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    shiftplug.provide("random", (torch.rand(1, 1, 4, 4), [0]), ipc=1)  # sets up the heap as a real run does
    for network in args.networks:
        arch, side = network.split(":")
        print(compare(arch, int(side), args.repeats), flush=True)
        torch.compiler.reset()


if __name__ == "__main__":
    main()
