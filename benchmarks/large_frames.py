"""The time and memory of a large frame under `vdp-plus`, once it has learned, over those under `source`.

python benchmarks/large_frames.py $D/camvid/day/images --model SPEC --mean M --std S
"""

import argparse
import resource
import statistics
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path

import psutil
import torch
from torch import Tensor, nn

import shiftplug

SIZE = (1024, 2048)
AT_REST = ("collecting", "settled")


def load(args: argparse.Namespace) -> nn.Module:
    return shiftplug.load_model(args.model, checkpoint=args.checkpoint, mean=args.mean, std=args.std, size=SIZE)


def frames(args: argparse.Namespace, model: nn.Module, noise: float) -> Iterator[Tensor]:
    generator = torch.Generator().manual_seed(0)
    for path in cycle(sorted(args.data.iterdir())):
        frame = model.preprocess(path)[None]
        yield frame.add_(torch.randn(frame.shape, generator=generator), alpha=noise).clamp_(0, 1)


def learn(args: argparse.Namespace, noise: float, state: Path) -> str:
    """Until a round of learning is over. Returns what it learned."""
    model = load(args)
    method = shiftplug.adapt("vdp-plus", model)
    for frame in islice(frames(args, model, noise), 200):
        method(frame)
        has_fitted = method.batches > 2 * method.provenance["options"]["window"]
        if has_fitted and method.inspect(frame)["stage"] in AT_REST:
            method.save(state)
            return f"after {method.batches} frames, {method.inspect(frame)['summary']}"
    raise SystemExit("it was still learning after 200 frames")


def build(model: nn.Module, state: Path | None) -> shiftplug.Method:
    return shiftplug.Method.load(state, model) if state else shiftplug.adapt("source", model)


def seconds(args: argparse.Namespace, noise: float, state: Path) -> list[float]:
    """The median of a frame, for `source` and for `vdp-plus`. They take turns, and the first frame warms up."""
    model, taken = load(args), ([], [])
    methods = build(model, None), build(model, state)
    for frame in islice(frames(args, model, noise), args.frames + 1):
        for method, own in zip(methods, taken, strict=True):
            started = time.perf_counter()
            method(frame)
            own.append(time.perf_counter() - started)
    return [statistics.median(own[1:]) for own in taken]


def megabytes(args: argparse.Namespace, noise: float, state: Path | None) -> tuple[float, float]:
    """The peak over three frames: in all, and above what was held before the method was built."""
    model = load(args)
    stream = list(islice(frames(args, model, noise), 3))
    before, method = psutil.Process().memory_info().rss / 1e6, build(model, state)
    for frame in stream:
        method(frame)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6  # Linux counts KiB
    return peak, peak - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder of frames")
    parser.add_argument("--model", required=True)
    parser.add_argument("--checkpoint")
    for flag in ("--mean", "--std"):
        parser.add_argument(flag, type=lambda text: [float(number) for number in text.split(",")])
    parser.add_argument("--noise", type=float, nargs="+", default=[0, 0.18], help="deviations of Gaussian noise")
    parser.add_argument("--frames", type=int, default=7, help="to time")
    args = parser.parse_args()

    # A new process for each job, so that each has a peak of its own.
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        state = Path(folder, "state")
        for noise in args.noise:
            print(f"noise {noise}: {pool.submit(learn, args, noise, state).result()}")
            times = pool.submit(seconds, args, noise, state).result()
            memory = zip(*(pool.submit(megabytes, args, noise, own).result() for own in (None, state)), strict=True)
            for name, (plain, own) in zip(("seconds", "peak MB", "MB for frames"), (times, *memory), strict=True):
                print(f"  {name}: source {plain:.2f}, vdp-plus {own:.2f}; ratio {own / plain:.2f}", flush=True)


if __name__ == "__main__":
    main()
