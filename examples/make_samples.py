"""Writes the sample files that the manual's walkthroughs use, in a few seconds and with no download.

python examples/make_samples.py samples

    nets.py, best.pt    a small classifier of handwritten digits, and its weights
    digits/             labelled digits, in train/ and val/
    camera.mp4          a camera that sees digits, and whose light fails half-way; it needs shiftplug[video]
    askew.mp4           the same digits, from a camera that is mounted askew
    truth.csv           the digit in each frame of those videos
    later/              other digits from the askew camera, with their labels

The digits come with scikit-learn, and are by Alpaydin and Kaynak.
"""

import argparse
import runpy
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.datasets import load_digits
from torch import Tensor
from torchvision.transforms.v2.functional import InterpolationMode, rotate

NETS = """from torch import nn


def build():
    layers = []
    for inputs, outputs in (3, 16), (16, 32), (32, 64):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(256, 10))
"""

SIDE = 32
FRAMES_A_DIGIT = 2


def as_picture(image: Tensor) -> Image.Image:
    return Image.fromarray((255 * image.clamp(0, 1)).round().byte().permute(1, 2, 0).numpy())


def write_classes(folder: Path, images: Tensor, labels: Tensor) -> None:
    for number, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        as_picture(image).save(folder / str(label) / f"{number}.png")


def in_bad_light(images: Tensor) -> Tensor:
    return 0.25 * images + 0.002 * torch.randn_like(images[:, :1])


def askew(images: Tensor) -> Tensor:
    return rotate(images, 35, InterpolationMode.BILINEAR)


def write_model(out: Path, images: Tensor, labels: Tensor) -> None:
    (out / "nets.py").write_text(NETS)
    network = runpy.run_path(str(out / "nets.py"))["build"]()
    optimizer = torch.optim.Adam(network.parameters(), 2e-3)
    for _ in range(5):
        for rows in torch.randperm(len(images)).split(50):
            optimizer.zero_grad()
            F.cross_entropy(network(images[rows]), labels[rows]).backward()
            optimizer.step()
    torch.save(network.state_dict(), out / "best.pt")


def write_video(path: Path, frames: Tensor) -> None:
    import av

    with av.open(path, "w") as video:
        stream = video.add_stream("libx264rgb", rate=25, width=SIDE, height=SIDE, pix_fmt="rgb24", options={"crf": "0"})
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_image(as_picture(frame))))
        video.mux(stream.encode())


def main(out: Path) -> None:
    torch.manual_seed(0)
    digits, order = load_digits(), torch.randperm(1797)
    grey = F.interpolate(torch.tensor(digits.images / 16).float()[order, None], SIDE, mode="bilinear")
    images, labels = grey.repeat(1, 3, 1, 1), torch.tensor(digits.target)[order]
    train, val, filmed, later = torch.arange(len(images)).split([1100, 300, 200, 197])

    for folder, rows in {"digits/train": train, "digits/val": val}.items():
        write_classes(out / folder, images[rows], labels[rows])
    write_classes(out / "later", askew(images[later]), labels[later])
    write_model(out, images[train], labels[train])
    if find_spec("av") is None:
        print('Left out the videos: pip install ".[video]"')
    else:
        frames = filmed.repeat_interleave(FRAMES_A_DIGIT)
        good, bad = images[frames].chunk(2)
        write_video(out / "camera.mp4", torch.cat([good, in_bad_light(bad)]))
        write_video(out / "askew.mp4", askew(images[frames]))
        rows = [f"{frame},{label}\n" for frame, label in enumerate(labels[frames].tolist())]
        (out / "truth.csv").write_text("".join(["frame,label\n", *rows]))
    print(f"Wrote the sample files in {out}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="a new folder")
    if (folder := parser.parse_args().out).exists():
        parser.error(f"{folder} exists; name a new folder")
    main(folder)
