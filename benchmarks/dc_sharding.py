"""Two processes on one thread each, beside one process on one thread. Start-up and the first step are left out.

python benchmarks/dc_sharding.py
"""

import json
import os
import subprocess
import sys
import time

import torch

import shiftplug

CASES = {
    "dc, ipc 10": ("dc", {"ipc": 10, "iterations": 1, "outer": 3}),
    "dc-fast, ipc 1": ("dc-fast", {"ipc": 1, "iterations": 60}),
    "dc-fast, ipc 10": ("dc-fast", {"ipc": 10, "iterations": 30}),
    "dc-plus, ipc 10": ("dc-plus", {"ipc": 10, "iterations": 20, "flip": True}),
}


def timed() -> None:
    data, seconds = (torch.rand(2560, 3, 32, 32, generator=torch.manual_seed(0)), torch.arange(10).repeat(256)), {}
    with shiftplug.sharded() as rank:
        for name, (provider, options) in CASES.items():
            times: list[float] = []
            tick = lambda *_, times=times: times.append(time.perf_counter())  # noqa: E731
            shiftplug.provide(provider, data, device="cpu", progress=tick, **options)
            seconds[name] = times[-2] - times[0]  # no training follows the last step
    if rank == 0:
        print(json.dumps(seconds))


def main() -> None:
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    one, two = (
        json.loads(subprocess.check_output([*launch, f"--nproc-per-node={count}", __file__, "timed"], env=one_thread))
        for count in (1, 2)
    )
    print("| | One process | Two | Speed-up |\n|---|--:|--:|--:|")
    for name in CASES:
        print(f"| {name} | {one[name]:.1f} s | {two[name]:.1f} s | {one[name] / two[name]:.2f} |")


if __name__ == "__main__":
    timed() if sys.argv[1:] == ["timed"] else main()
