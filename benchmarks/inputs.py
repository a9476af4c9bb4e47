"""Makes the inputs that `speed` times, in the working folder: a small one, and one of ten times the size."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import av
import numpy as np
import pyarrow
import pyarrow.parquet
import torch
from PIL import Image, ImageOps
from torch import Tensor

import shiftplug
from benchmarks.models import export_onnx
from benchmarks.speed import LARGE, MODEL, SMALL
from shiftplug.cli._app import main as command

_SCENE_FRAMES, _SWAY = 15, 64


def make(photos: str) -> None:
    torch.manual_seed(0)
    classes = [sorted(folder.iterdir()) for folder in sorted(Path(photos).iterdir())]
    files = [file for one_of_each in zip(*classes, strict=False) for file in one_of_each]
    model = shiftplug.load_model(MODEL)
    night = at_night(torch.stack([model.preprocess(file) for file in files[:LARGE]]))
    for count in (SMALL, LARGE):
        write_photos(folder := Path(str(count)), files[:count])
        write_video(folder / "video.mp4", files, count)
        np.save(folder / "night.npy", night[:count].numpy())
        noise = torch.rand(count, 3, 32, 32), torch.arange(count) % 10
        shiftplug.provide("random", noise, ipc=count // 10).save(folder / "set.safetensors")
        pixels = torch.randint(256, (count, 32, 32, 3), dtype=torch.uint8)
        np.savez(folder / "arrays.npz", images=pixels.numpy(), labels=noise[1].numpy())
        seeds = f"--model {MODEL} --data {SMALL}/photos --limit 2 --shuffle --seeds {count // 10}"
        command(f"evaluate --method source,gamma {seeds} --json {folder}/results.json".split())
    shutil.copytree(str(SMALL), "warm-up", dirs_exist_ok=True)
    Path("warm-up/out").mkdir(exist_ok=True)
    shutil.copy(min(Path("warm-up").glob("photos/*/*")), "frame.jpg")

    method = shiftplug.adapt("vdp-plus", model)
    while not method.inspect(night[:4] / 255)["settled"]:
        method(night[torch.randperm(LARGE)[:32]] / 255)
    Path("night.txt").write_text(method.inspect(night[:4] / 255)["summary"])
    method.save("night.state")
    command(f"freeze night.state --model {MODEL} --out frozen.onnx --overwrite".split())
    export_onnx(model=MODEL, out=Path("model.onnx"))


def at_night(images: Tensor) -> Tensor:
    """Bytes with a fifth of the light, and a sensor's noise."""
    return (255 * (images / 5 + 0.03 * torch.randn_like(images))).round().clamp(0, 255).byte()


def write_photos(folder: Path, files: Sequence[Path]) -> None:
    """As JPEGs of 1024 x 768 in class folders, with a CSV of their labels; and as parquet."""
    names, labels = [f"photos/{file.parent.name}/{file.stem}.jpg" for file in files], [f.parent.name for f in files]
    for file, name in zip(files, names, strict=True):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        ImageOps.fit(Image.open(file).convert("RGB"), (1024, 768)).save(folder / name, quality=90)
    (folder / "labels.csv").write_text("\n".join(map(",".join, [("file", "label"), *zip(names, labels, strict=True)])))
    table = pyarrow.table({"image": [(folder / name).read_bytes() for name in names], "label": labels})
    pyarrow.parquet.write_table(table, folder / "table.parquet")


def write_video(path: Path, files: Sequence[Path], frames: int) -> None:
    """H.264 at 1080p. The camera sways over one photograph after another."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast"}, width=1920, height=1080)
        for number in range(frames):
            if number % _SCENE_FRAMES == 0:
                photograph = Image.open(files[number // _SCENE_FRAMES]).convert("RGB")
                scene = np.asarray(ImageOps.fit(photograph, (1920 + _SWAY, 1080 + _SWAY)))
            x, y = (round(_SWAY / 2 * (1 + np.sin(number / period))) for period in (17, 29))
            pixels = np.ascontiguousarray(scene[y : y + 1080, x : x + 1920])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
