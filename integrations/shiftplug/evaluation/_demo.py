"""The demo's material: scikit-learn's 8 x 8 digits, a small classifier of them, and a drift to adapt to."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

from shiftplug._runtime import Progress, seeded
from shiftplug.data._arrays import ArraySet, from_arrays
from shiftplug.toolkit import train_epoch

_TRAINING_IMAGES = 1197  # of 1,797
_EPOCHS = 10


def digits(seed: int) -> tuple[ArraySet, ArraySet]:
    """A training and a test split."""
    found = load_digits()
    with seeded(seed):
        train, test = torch.randperm(len(found.target)).tensor_split([_TRAINING_IMAGES])
    return (
        from_arrays(found.images[train] / 16, found.target[train], source="scikit-learn digits, train"),
        from_arrays(found.images[test] / 16, found.target[test], source="scikit-learn digits, test"),
    )


def _enlarged(data: ArraySet) -> torch.Tensor:
    """At 16 x 16, a prompt covers a part of the digit and not most of it."""
    return F.interpolate(data.images, size=16, mode="bilinear")


def train_classifier(train: ArraySet, seed: int, progress: Progress) -> nn.Module:
    """A small BatchNorm network, trained on clean digits."""
    with seeded(seed):
        layers: list[nn.Module] = []
        for inputs, outputs in ((1, 16), (16, 32), (32, 64)):
            layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]
        network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 2 * 2, 10))
        optimizer = torch.optim.Adam(network.parameters(), lr=2e-3)
        for epoch in range(_EPOCHS):
            train_epoch(network, optimizer, _enlarged(train), train.labels, batch_size=64)
            progress(epoch + 1, _EPOCHS)
    return network.eval()


def drifting(test: ArraySet, seed: int) -> dict[str, ArraySet]:
    """The test digits, five times over, as a camera might come to see them."""
    clean = _enlarged(test)
    with seeded(seed):
        drifts = {
            "clean": clean,
            "dim": 0.3 * clean,
            "haze": 0.4 * clean + 0.5,
            "blur": F.avg_pool2d(clean, 5, stride=1, padding=2),
            "noise": clean + 0.35 * torch.randn_like(clean),
        }
    domains = {}
    for name, images in drifts.items():
        domains[name] = from_arrays(images.clamp(0, 1), test.labels, source=f"scikit-learn digits, {name}")
        domains[name].origin["kind"] = "regenerated"
    return domains
