"""Times the tuned matching step beside the plain one, on the same networks and batches.

python benchmarks/dc_step.py $SHIFTPLUG_TEST_DATA/cifar10
"""

import argparse
import resource
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import plain_dc
import shiftplug
from plugin_dc._matching import image_gradient
from shiftplug.toolkit import build_network, normalize, seeded


def timed(step: Callable[[], tuple[Tensor, Tensor]]) -> tuple[float, Tensor]:
    started = time.perf_counter()
    gradient = step()[1].cpu()  # the copy waits for a GPU
    return time.perf_counter() - started, gradient


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9  # Linux counts KiB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="CIFAR-10, as an .npz or a folder")
    parser.add_argument("--ipc", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    # Memory first, through the public call: a process's peak never falls, and the plain step will raise it.
    train = shiftplug.load_data(args.data)
    made = shiftplug.provide("dc", train, ipc=args.ipc, iterations=2, outer=1, device=args.device)
    tuned_gb, chunk = peak_gb(), made.provenance["options"]["chunk"]

    data = shiftplug.ClassImages(train).to(torch.device(args.device))
    times: dict[str, list[float]] = {"plain": [], "tuned": []}
    differences = []
    for repeat in range(args.repeats + 1):
        with seeded(repeat):
            network = build_network("convnet", data.shape, len(data)).to(args.device)
            stock = plain_dc.convnet(data.shape[0], len(data)).to(args.device)
            stock.load_state_dict(network.state_dict())
            real = [normalize(data.sample(label, 256), data.mean, data.std) for label in range(len(data))]
            synthetic = torch.randn(len(data), args.ipc, *data.shape).to(args.device)
            plain_seconds, plain = timed(partial(plain_dc.image_gradient, stock, real, synthetic))
            tuned_seconds, tuned = timed(partial(image_gradient, network, real, synthetic, chunk))
        differences.append(float((tuned - plain).norm() / plain.norm()))
        if repeat > 0:  # the first warms up
            times["plain"].append(plain_seconds)
            times["tuned"].append(tuned_seconds)

    ratios = [plain / tuned for plain, tuned in zip(times["plain"], times["tuned"], strict=True)]
    print(f"{made.provenance['hardware']}; torch {torch.__version__}; ipc {args.ipc}; chunks of {chunk}")
    for name, seconds in times.items():
        print(f"{name}: {statistics.median(seconds):.3f} s a step (median of {len(seconds)})")
    print(f"speed-up: {statistics.median(ratios):.2f} (from {min(ratios):.2f} to {max(ratios):.2f})")
    print(f"peak memory of the process: {tuned_gb:.2f} GB tuned, {peak_gb():.2f} GB once plain has run")
    print(f"relative difference of the image gradients: at most {max(differences):.1e}")


if __name__ == "__main__":
    main()
