"""Checks an installed shiftplug from outside the checkout, and runs each job briefly in the current folder."""

import json
import subprocess
import sys
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from sklearn.datasets import load_digits

from shiftplug.cli._app import main

PACKAGES = {"plugin_dc", "plugin_vdp", "shiftplug"}
MODEL = """from torch import manual_seed, nn
def net():
    manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 10))
def segmenter():
    return nn.Conv2d(3, 2, 1)
"""


def run(command: str) -> None:
    assert main(command.split()) == 0, command


def shiftplug(command: str) -> Any:
    program = Path(sys.executable).with_name("shiftplug")
    return json.loads(subprocess.check_output([program, *command.split(), "--json", "-"]))


tops = {file.parts[0] for file in distribution("shiftplug").files or () if file.suffix == ".py"}
assert tops == PACKAGES, f"the distribution installs {tops}"
for package in PACKAGES:
    folder = Path(find_spec(package).origin).parent
    assert folder.is_relative_to(sys.prefix), f"{package} comes from {folder}"
    assert (folder / "py.typed").exists(), f"{package} lacks py.typed"

digits = load_digits()
Path("digits").mkdir()
for split, rows in (("train", slice(1500)), ("test", slice(1500, None))):
    np.savez(f"digits/{split}.npz", images=digits.images[rows] / 16, labels=digits.target[rows])
Path("net.py").write_text(MODEL)

reports = shiftplug("evaluate --method source,norm,vdp --model net.py:net --data digits --plot errors.png")["evaluate"]
assert [report["method"] for report in reports] == ["source", "norm", "vdp"]
run("condense --data digits --ipc 1 -o iterations=30 -o real_batch=8 --out s.safetensors")
(score,) = shiftplug("score s.safetensors --data digits --epochs 50")["score"]
assert score["accuracy"] > 40, f"the condensed set scores {score['accuracy']}"

pixels, labels = (digits.images[:40] * 15).astype(np.uint8), digits.target[:40]
names = [f"{index}.png" for index in range(len(pixels))]
for folder in ("files", "street/images", "street/masks"):
    Path(folder).mkdir(parents=True)
for name, image in zip(names, pixels, strict=True):
    Image.fromarray(image).save(f"files/{name}")
    Image.fromarray(image).convert("RGB").save(f"street/images/{name}")
    Image.fromarray((image > 99).astype(np.uint8)).save(f"street/masks/{name}")
Path("files/labels.csv").write_text("file,label\n" + "".join(map("{},{}\n".format, names, labels)))
encoded = [{"bytes": Path("files", name).read_bytes(), "path": name} for name in names]
pq.write_table(pa.table({"image": encoded, "label": labels}), "digits.parquet")
with av.open("camera.mkv", "w") as video:
    stream = video.add_stream("ffv1", 25, width=8, height=8, pix_fmt="gray")
    for frame in [*(av.VideoFrame.from_ndarray(image, "gray") for image in pixels), None]:
        video.mux(stream.encode(frame))

run("predict --method vdp-plus --model net.py:net --data camera.mkv --out p.csv --report p.html --save-state state")
assert len(Path("p.csv").read_text().splitlines()) == 1 + len(pixels)
run("freeze state --model net.py:net --out frozen.pt2")
run("freeze state --model net.py:net --out frozen.onnx")
for data in ("files", "digits.parquet"):
    run(f"evaluate --method source --model frozen.onnx --data {data}")
run("evaluate --method source --model net.py:segmenter --data street")
