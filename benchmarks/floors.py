"""What each feature is compared with, without shiftplug. A floor gets ready in an input's folder, and gives its work.

Each imports what it needs, since a command is compared with the floor's whole process.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.speed import MODEL, SMALL

Work = Callable[[], object]


def timed(prepare: Callable[[], Work]) -> None:
    """Print the seconds of the work, after a warm-up on the small input."""
    here = Path.cwd()
    os.chdir(here.parent / "warm-up")
    prepare()()
    os.chdir(here)
    work, started = prepare(), time.perf_counter()
    work()
    print("timed", time.perf_counter() - started)


def count() -> int:
    return SMALL if Path.cwd().name == "warm-up" else int(Path.cwd().name)


def torch() -> Work:
    """Importing it."""
    import torch

    return lambda: torch


def _plain_model() -> Any:
    import timm

    return timm.create_model(MODEL.removeprefix("timm:"), pretrained=True).eval().requires_grad_(False)


def model(batch_size: int = 16) -> Work:
    """timm's ResNet-18, on floats that are in memory."""
    import torch

    network, images = _plain_model(), torch.rand(batch_size, 3, 224, 224)
    return lambda: [network(images[: count() - start]) for start in range(0, count(), batch_size)]


def model_by_frame() -> Work:
    return model(1)


def onnx_by_frame(file: str = "../model.onnx") -> Work:
    """The file, on the night's frames."""
    import numpy as np
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(os.environ["OMP_NUM_THREADS"])
    session, frames = onnxruntime.InferenceSession(file, options), np.load("night.npy", mmap_mode="r")
    return lambda: [session.run(None, {"images": frame[None] / np.float32(255)}) for frame in frames]


def onnx_export() -> Work:
    import torch

    shapes, network = ({0: torch.export.Dim("batch")},), _plain_model()
    return lambda: torch.onnx.export(network, (torch.rand(2, 3, 224, 224),), "out/plain.onnx", dynamic_shapes=shapes)


def jpegs() -> Work:
    """Pillow decodes them, and nothing resizes them."""
    from PIL import Image

    return lambda: [Image.open(file).load() is None for file in Path("photos").glob("*/*")]


def video() -> Work:
    """PyAV decodes it to RGB."""
    import av

    def decode() -> None:
        with av.open("video.mp4") as container:
            for frame in container.decode(video=0):
                frame.to_ndarray(format="rgb24", threads=1)

    return decode


def dc() -> Work:
    """Two iterations of the plain loop, on images that Pillow has resized."""
    import numpy as np
    import torch
    from PIL import Image

    from benchmarks import plain_dc

    def condense() -> None:
        classes = ([Image.open(file).resize((32, 32)) for file in own.iterdir()] for own in Path("photos").iterdir())
        real = [torch.tensor(np.stack(images)).permute(0, 3, 1, 2).contiguous() / 255 for images in classes]
        for _ in range(2):
            plain_dc.outer_step(real, ipc=1, inner=0)

    return condense


def training() -> Work:
    """Four epochs of the plain loop, and a pass over as many test images."""
    import torch

    from benchmarks import plain_dc

    def train() -> None:
        network, images = plain_dc.convnet(3, 10), torch.rand(count(), 3, 32, 32)
        plain_dc.train(network, torch.optim.SGD(network.parameters(), 0.01, 0.9), images, torch.arange(count()) % 10, 4)
        network.requires_grad_(False)(images)

    return train


def pngs() -> Work:
    """Pillow writes the images, from a process that has torch."""
    import numpy as np
    import torch
    from PIL import Image

    images = torch.from_numpy(np.load("arrays.npz")["images"])
    return lambda: [Image.fromarray(image.numpy()).save(f"out/{row}.png") for row, image in enumerate(images)]
