"""`shiftplug predict` on 720p videos that darken half-way: the shifts that it reports, and its peak memory.

python benchmarks/predict_video.py $D/photos videos/ --model SPEC --size 32

Flags that it does not know go to the command. The videos are made once, and kept with the outputs.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageOps

WIDTH, HEIGHT, RATE = 1280, 720, 25
MARGIN = 64  # pixels that the camera sways by
SCENE_FRAMES = {"steady": 10**9, "scenes": 20}


def write_video(path: Path, photographs: list[Path], frames: int, scene_frames: int) -> None:
    """The camera sways over one photograph after another. From half-way, it has a third of the light, and noise."""
    rng = np.random.default_rng(0)
    order = rng.permutation(len(photographs))
    noise = rng.normal(0, 4, (HEIGHT + MARGIN, WIDTH + MARGIN, 3)).round().astype(np.int16)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", RATE, {"preset": "ultrafast", "crf": "28"}, width=WIDTH, height=HEIGHT)
        for number in range(frames):
            if number % scene_frames == 0:
                with Image.open(photographs[order[number // scene_frames % len(order)]]) as photograph:
                    scene = np.asarray(ImageOps.fit(photograph.convert("RGB"), (WIDTH + MARGIN, HEIGHT + MARGIN)))
            x, y = (round(MARGIN / 2 * (1 + np.sin(number / period))) for period in (17, 29))
            pixels = scene[y : y + HEIGHT, x : x + WIDTH]
            if number >= frames // 2:
                x, y = rng.integers(MARGIN, size=2)
                pixels = (pixels // 3 + noise[y : y + HEIGHT, x : x + WIDTH]).clip(0, 255).astype(np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))))
        container.mux(stream.encode())


def run(video: Path, flags: list[str]) -> str:
    report = video.with_suffix(".html")
    files = [f"--data={video}", f"--out={video.with_suffix('.csv')}", f"--report={report}", "--overwrite"]
    command = [sys.executable, "-m", "shiftplug", "predict", "--method=vdp-plus", "--device=cpu", *files, *flags]
    started, child = time.perf_counter(), subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    said = child.stderr.read()
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(said)
    lines = re.findall(r"^  (shift .*|no shift)$", said, re.MULTILINE)
    peak = usage.ru_maxrss * 1024 / 1e6  # Linux counts KiB
    times = f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU in {time.perf_counter() - started:.0f} s"
    return "\n  ".join([f"peak {peak:.0f} MB, {times}", *lines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("photographs", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", default="12,120")
    parser.add_argument("--kinds", default="steady,scenes")
    args, flags = parser.parse_known_args()

    args.folder.mkdir(parents=True, exist_ok=True)
    for kind in args.kinds.split(","):
        for seconds in map(int, args.seconds.split(",")):
            if not (video := args.folder / f"{kind}-{seconds}.mp4").exists():
                write_video(video, sorted(args.photographs.rglob("*.jpg")), seconds * RATE, SCENE_FRAMES[kind])
            print(f"{video.name}, dark from {seconds / 2:.1f} s: {run(video, flags)}", flush=True)


if __name__ == "__main__":
    main()
