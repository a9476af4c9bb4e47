"""The time of `shiftplug.pick`, beside one plain pass of the model over the same frames, in seconds of one CPU thread.

python benchmarks/pick_speed.py CIFAR10_TEST.npz
"""

import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import av
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import resnet18

import shiftplug
from resnet20 import ResNet20


def seconds(work: Callable[[], object]) -> float:
    """The least of three, so imports are left out."""
    times = []
    for _ in range(3):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return min(times)


@torch.no_grad()
def plain_pass(model: nn.Module, frames: Tensor | Path) -> None:
    if isinstance(frames, Tensor):
        for batch in frames.split(16):
            model(batch)
        return
    with av.open(frames) as container:
        held = []
        for frame in container.decode(video=0):
            held.append(torch.from_numpy(frame.to_ndarray(format="rgb24")).permute(2, 0, 1))
            if len(held) == 16:
                model(torch.stack(held) / 255)
                held.clear()


def write_video(path: Path, images: Iterable[Tensor]) -> Path:
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, width=224, height=224)
        for image in images:
            array = image.mul(255).byte().permute(1, 2, 0).contiguous().numpy()
            container.mux(stream.encode(av.VideoFrame.from_ndarray(array)))
        container.mux(stream.encode())
    return path


def main(data: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    images = shiftplug.load_data(data).images[:4000] / 255
    large = F.interpolate(images[:256], 224, mode="bicubic").clamp(0, 1)
    stills = (images[:25].repeat_interleave(160, dim=0) + 0.02 * torch.randn_like(images)).clamp(0, 1)
    small_model, large_model = ResNet20().eval(), resnet18().eval()
    with tempfile.TemporaryDirectory() as folder:
        shots = ((large[n // 32] + 0.03 * torch.randn(3, 224, 224)).clamp(0, 1) for n in range(256))
        cases: dict[str, tuple[nn.Module, Tensor | Path]] = {
            "ResNet-20, 4,000 images": (small_model, images),
            "ResNet-20, 25 still shots of 160 frames with noise": (small_model, stills),
            "ResNet-18, 256 images": (large_model, large),
            "ResNet-18, a video of 8 still shots with noise": (large_model, write_video(Path(folder, "a.mp4"), shots)),
        }
        for name, case in cases.items():
            plain, picking = (seconds(partial(work, *case)) for work in (plain_pass, shiftplug.pick))
            print(f"{name}: {plain:.1f} s plain, {picking:.1f} s to pick, {picking / plain:.2f} times", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
