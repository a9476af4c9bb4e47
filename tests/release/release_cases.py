"""What is saved with a release, and replayed by every later one. This file uses public names only."""

import safetensors.torch
import torch
from torch import nn

from support import scenes, toy_data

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
