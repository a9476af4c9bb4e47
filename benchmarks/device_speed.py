"""Each method's and each provider's speed and peak memory on one device, as ratios in one run. It needs no data.

python benchmarks/device_speed.py methods --device cuda    # or: providers
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import timm
import torch

import shiftplug
from shiftplug.toolkit import build_network, seeded

METHODS = ("source", "norm", "pseudo-label", "tent", "cotta", "roid", "vdp", "vdp-plus")
CLASS_BY_CLASS = {"batched": False}
PROVIDERS = {
    "dc, class by class": ("dc", CLASS_BY_CLASS),
    "dc": ("dc", {}),
    "dc, amp": ("dc", {"amp": True}),
    "dc on resnet18, class by class": ("dc", CLASS_BY_CLASS | {"arch": "resnet18"}),
    "dc on resnet18": ("dc", {"arch": "resnet18"}),
    "dsa": ("dsa", {}),
    "dc-fast": ("dc-fast", {"outer": 1}),
    "dc-plus": ("dc-plus", {}),
    "dc-pretrained, at 224 pixels": ("dc-pretrained", {"real_images": 2, "view_images": 2}),
}


def method_steps(name: str, args: argparse.Namespace, tick: Callable[[], None]) -> None:
    """A ResNet-18 with random weights, on batches of noise: a measure of speed, and not of accuracy."""
    with seeded(0):
        method = shiftplug.adapt(name, build_network("resnet18-bn", (3, 32, 32), 10).eval()).to(args.device)
        images = torch.rand(args.images, 3, 32, 32).to(args.device)
    for _ in range(args.steps + 1):
        method(images)
        tick()


def provider_steps(name: str, args: argparse.Namespace, tick: Callable[[], None]) -> None:
    with seeded(0):
        data = torch.rand(10 * args.images, 3, 32, 32), torch.arange(10).repeat(args.images)
        provider, options = PROVIDERS[name]
        if provider == "dc-pretrained":  # random weights are as quick, and need no download
            options = options | {"backbone": timm.create_model("resnet18")}
    run = {"ipc": 1, "iterations": args.steps + 1, "device": args.device, "progress": lambda done, total: tick()}
    shiftplug.provide(provider, data, **run, **options)


def measure(work: Callable[[Callable[[], None]], None], device: torch.device) -> tuple[float, str]:
    """The seconds a step, without the first; and the peak memory, where the device tells it."""
    times: list[float] = []

    def tick() -> None:
        torch.zeros(1, device=device).item()  # waits for a GPU
        times.append(time.perf_counter())

    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    work(tick)
    peak = f"{torch.cuda.max_memory_allocated(device) / 1e9:.2f}" if device.type == "cuda" else ""
    return (times[-1] - times[0]) / (len(times) - 1), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("methods", "providers"))
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--images", type=int, default=256, help="in a batch, or of each class")
    args = parser.parse_args()

    names, steps = (METHODS, method_steps) if args.what == "methods" else (PROVIDERS, provider_steps)
    print("| | Seconds a step | Ratio to the first row | Peak GB |\n|---|--:|--:|--:|")
    first = None
    for name in names:
        seconds, peak = measure(partial(steps, name, args), args.device)
        first = first or seconds
        print(f"| {name} | {seconds:.4f} | {seconds / first:.2f} | {peak} |", flush=True)


if __name__ == "__main__":
    main()
