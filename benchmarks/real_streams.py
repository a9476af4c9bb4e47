"""The streams that `shiftplug evaluate` cannot run: a lens cap, and large frames.

python benchmarks/real_streams.py large-frames $D/lol/high --model timm:resnet18.a1_in1k
"""

import argparse
import resource
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms.v2.functional import pil_to_tensor

import shiftplug


def read_folder(folder: Path) -> Tensor:
    return torch.stack([pil_to_tensor(Image.open(path).convert("RGB")) for path in sorted(folder.iterdir())]) / 255


def error(method: nn.Module, images: Tensor, labels: Tensor, batch_size: int) -> float:
    predicted = torch.cat([method(batch).argmax(1) for batch in images.split(batch_size)])
    return 100 * float((predicted != labels).float().mean())


def lens_cap(model: nn.Module, data: Path, names: list[str]) -> None:
    """The error on 32 clean frames, one at a time, after 64 black ones."""
    clean = shiftplug.load_data(data, split="test")
    images, labels = clean.batch(torch.arange(32)), clean.labels[:32]
    for name in names:
        method = shiftplug.adapt(name, model)
        for _ in range(64):
            method(torch.zeros_like(images[:1]))
        print(f"{name}: {error(method, images, labels, 1):.1f}%")


def large_frames(model: nn.Module, data: Path, names: list[str]) -> None:
    """Time and memory on 17 noisy frames of each size. The peak is the process's so far, so sizes rise."""
    photographs, generator = read_folder(data)[:17], torch.Generator().manual_seed(0)
    for size in ((180, 320), (360, 640), (720, 1280)):
        for name in names:
            method, seconds = shiftplug.adapt(name, model), []
            for photograph in photographs:
                frame = F.interpolate(photograph[None], size, mode="bilinear")
                frame = (frame + 0.1 * torch.randn(frame.shape, generator=generator)).clamp(0, 1)
                started = time.perf_counter()
                method(frame)
                seconds.append(time.perf_counter() - started)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6  # Linux counts KiB
            print(f"{size[0]}p {name}: {sum(seconds):.1f} s, worst frame {max(seconds):.2f} s, peak {peak:.0f} MB")


def main() -> None:
    streams = {"lens-cap": lens_cap, "large-frames": large_frames}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stream", choices=streams)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--checkpoint")
    for flag in ("--mean", "--std"):
        parser.add_argument(flag, type=lambda text: [float(number) for number in text.split(",")])
    parser.add_argument("--methods", default="source,vdp-plus")
    args = parser.parse_args()

    model = shiftplug.load_model(args.model, checkpoint=args.checkpoint, mean=args.mean, std=args.std)
    streams[args.stream](model, args.data, args.methods.split(","))


if __name__ == "__main__":
    main()
