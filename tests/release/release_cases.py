"""What is saved with a release, and replayed by every later one. This file uses public names only."""

import json
import subprocess
import sys

import safetensors.torch
import torch
import typer
from torch import nn

from shiftplug.cli._app import app
from support import scenes, toy_data

PUBLIC_MODULES = [
    "shiftplug",
    "shiftplug.toolkit",
    *(f"shiftplug.hosts.{name}" for name in ("argparse", "avalanche", "lightning", "robustbench", "torch_ttt", "tta")),
    "plugin_dc",
    "plugin_vdp",
]

# A case's method, its options, and the batches after which it is saved. Each domain lasts 30 batches.
METHOD_CASES = {
    "source": ("source", {}, 33),
    "norm": ("norm", {}, 33),
    "pseudo-label": ("pseudo-label", {}, 33),
    "tent": ("tent", {}, 33),
    "cotta": ("cotta", {"augmentations": 2, "confidence": 1, "ema": 0.9}, 33),
    "roid": ("roid", {}, 33),
    "vdp": ("vdp", {"lr": 0.01, "threshold": 0.02}, 33),
    "vdp-plus": ("vdp-plus", {}, 33),  # one domain settled, one still learning, and images waiting for a window
    "vdp-plus-settled": ("vdp-plus", {}, 28),
}
FOLLOWING_BATCHES = 6

# A provider's options, and the step after which it is interrupted. `random` has no steps to resume.
_MATCHING = {"iterations": 3, "outer": 3, "real_batch": 4}
PROVIDER_CASES = {
    "dc": (_MATCHING | {"arch": "support:Net", "inner": 2}, 4),
    "dsa": (_MATCHING | {"arch": "support:Net", "inner": 2}, 4),
    "dc-fast": (_MATCHING, 4),
    "herding": ({"epochs": 4}, 2),
    "k-center": ({"epochs": 4}, 2),
    "forgetting": ({"epochs": 4}, 2),
}
# Their checkpoints hold the same 2 MB ConvNet as herding's, so only their metadata is kept.
SAME_TENSORS_AS_HERDING = ("k-center", "forgetting")


def classifier(weights=None):
    layers = []
    for inputs, outputs, stride in ((3, 8, 1), (8, 8, 2), (8, 16, 2)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 6))
    if weights is not None:
        network.load_state_dict(safetensors.torch.load_file(weights))
    return network.eval()


def stream():
    """Batches of 20: thirty with lost pixels, then thirty in haze."""
    kept = torch.rand(600, 1, 16, 16, generator=torch.Generator().manual_seed(3)) > 0.3
    return torch.cat([scenes(600, seed=1)[0] * kept, 0.2 * scenes(600, seed=2)[0] + 0.7]).split(20)


def provider_data():
    return toy_data(shape=(3, 4, 4))


def flags(command=None, path="shiftplug"):
    """Each command's flags and arguments."""
    command = command or typer.main.get_command(app)
    found = {}
    for place, parameter in enumerate(command.params):
        positional = not parameter.opts[0].startswith("-")
        for spelling in [f"argument {place}"] if positional else parameter.opts:
            takes_value = not getattr(parameter, "is_flag", False)
            default = None if parameter.required or parameter.default is None else str(parameter.default)
            found[f"{path} {spelling}"] = {"required": parameter.required, "value": takes_value, "default": default}
    for name, subcommand in getattr(command, "commands", {}).items():
        found |= flags(subcommand, f"{path} {name}")
    return found


def options():
    """Each built-in plugin's options, with the types and words that each takes."""
    listing = json.loads(subprocess.check_output([sys.executable, "-m", "shiftplug", "plugins", "--json"]))
    return {
        f"{plugin['kind']} {plugin['name']}": {
            option["name"]: {"takes": option["type"].split(" | "), "required": option["required"]}
            for option in plugin["options"]
        }
        for plugin in listing["plugins"]
        if plugin["owner"] == "shiftplug"
    }
