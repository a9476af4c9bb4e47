"""Checks an installed shiftplug from outside the checkout, and runs both jobs briefly in the current folder."""

import json
import subprocess
import sys
from importlib.metadata import distribution
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

PACKAGES = {"plugin_dc", "plugin_vdp", "shiftplug"}
MODEL = """from torch import nn
def net():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 10))
"""


def shiftplug(command: str) -> Any:
    program = Path(sys.executable).with_name("shiftplug")
    return json.loads(subprocess.check_output([program, *command.split(), "--json", "-"]))


tops = {file.parts[0] for file in distribution("shiftplug").files or () if file.suffix == ".py"}
assert tops == PACKAGES, f"the distribution installs {tops}"
for package in PACKAGES:
    folder = Path(find_spec(package).origin).parent
    assert folder.is_relative_to(sys.prefix), f"{package} comes from {folder}"
    assert (folder / "py.typed").exists(), f"{package} lacks py.typed"

kernels = Path(find_spec("shiftplug").origin).parent / "_condensation" / "kernels" / "c"
assert {"convnet.c", "product.h"} <= {file.name for file in kernels.iterdir()}, "the C source is not installed"

digits = load_digits()
Path("digits").mkdir()
for split, rows in (("train", slice(1500)), ("test", slice(1500, None))):
    np.savez(f"digits/{split}.npz", images=digits.images[rows] / 16, labels=digits.target[rows])
Path("net.py").write_text(MODEL)

reports = shiftplug("evaluate --method source,norm,vdp --model net.py:net --data digits")["evaluate"]
assert [report["method"] for report in reports] == ["source", "norm", "vdp"]
shiftplug("condense --data digits --ipc 1 -o iterations=30 -o real_batch=8 --out s.safetensors")
(score,) = shiftplug("score s.safetensors --data digits --epochs 50")["score"]
assert score["accuracy"] > 40, f"the condensed set scores {score['accuracy']}"
