"""Two processes on one thread each, beside one process on one thread: turn by turn, as medians of their steps.

OMP_NUM_THREADS=1 torchrun --standalone --nproc-per-node 2 benchmarks/dc_sharding.py
"""

import argparse
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist

import shiftplug

CASES: dict[str, tuple[str, int, dict[str, Any]]] = {  # the provider, its reports of progress in a step, and options
    "dc, ipc 1": ("dc", 1, {"ipc": 1, "iterations": 3}),
    "dc, ipc 10": ("dc", 1, {"ipc": 10, "iterations": 1, "outer": 3}),
    "dc-fast, ipc 1": ("dc-fast", 2, {"ipc": 1, "iterations": 16}),
    "dc-fast, ipc 10": ("dc-fast", 2, {"ipc": 10, "iterations": 10, "init": "real"}),
    "dc-plus, ipc 1": ("dc-plus", 1, {"ipc": 1, "iterations": 12, "flip": True}),
    "dc-plus, ipc 10": ("dc-plus", 1, {"ipc": 10, "iterations": 10, "flip": True}),
}


def step_seconds(case: str, data: Any) -> list[float]:
    """Without the first step, which warms up, and the last, which no training follows."""
    (provider, ticks, options), times = CASES[case], []
    shiftplug.provide(provider, data, device="cpu", progress=lambda *_: times.append(time.perf_counter()), **options)
    return torch.tensor(times[:-1:ticks], dtype=torch.float64).diff().tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("providers", nargs="*", default=["dc", "dc-fast", "dc-plus"])
    parser.add_argument("--turns", type=int, default=2)
    args = parser.parse_args()
    data = torch.rand(2560, 3, 32, 32, generator=torch.manual_seed(0)), torch.arange(10).repeat(256)
    dist.init_process_group("gloo")
    if first := dist.get_rank() == 0:
        print("| | One process | Two | Speed-up |\n|---|--:|--:|--:|")
    for case in (name for name, (provider, *_) in CASES.items() if provider in args.providers):
        alone, together = [], []
        for _ in range(args.turns):
            alone += step_seconds(case, data) if first else []
            dist.barrier()
            with shiftplug.sharded():
                together += step_seconds(case, data)
        if first:
            one, two = statistics.median(alone), statistics.median(together)
            print(f"| {case} | {1000 * one:.0f} ms | {1000 * two:.0f} ms | {one / two:.2f} |", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
