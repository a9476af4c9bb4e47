"""Small models and data that many tests share."""

import copy
import functools
import importlib
import os
import random
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import shiftplug
from shiftplug._check import contrary_labels, options_for
from shiftplug._core.plugins.contract import snapshot as snapshot
from shiftplug._core.plugins.registry import registry
from shiftplug.toolkit import read_labelled, seeded

TESTS = Path(__file__).parent
ROOT, FIXTURES = TESTS.parent, TESTS / "fixtures"
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]}

# Those that take `Net`. The two that need a ViT meet the same checks in test_token_prompts.py.
BUILT_IN = [each.name for each in registry().entries if each.kind == "method" and each.name not in ("dpcore", "foa")]
# With those of the example plugin, for tests that have its fixture
METHODS = [*BUILT_IN, "tint"]
PROVIDERS = [entry.name for entry in registry().entries if entry.kind == "provider"] + ["means"]


class Net(nn.Sequential):
    """Has what trips methods up: BatchNorm2d, BatchNorm1d and dropout. Takes any image size."""

    def __init__(self, channels=3, classes=3):
        super().__init__(
            nn.Conv2d(channels, 8, 3, padding=1),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Dropout(0.5),
            nn.Linear(8, 8),
            nn.BatchNorm1d(8),
            nn.Linear(8, classes),
        )


class Recorder(shiftplug.Method):
    """Always answers class 0, and keeps each image's first byte."""

    def __init__(self, outputs=3):
        super().__init__(nn.Identity())
        self.outputs, self.seen = outputs, []

    def classify(self, images):
        return -torch.arange(self.outputs).float().expand(len(images), -1)

    def step(self, images):
        self.seen.append((images[:, 0, 0, 0] * 255).round().long().tolist())
        return self.classify(images)


def numbered(labels, start=0):
    return torch.arange(start, start + len(labels)).byte().view(-1, 1, 1, 1).repeat(1, 1, 4, 4), torch.tensor(labels)


def batches(count, size=6, shape=(3, 12, 12), device="cpu"):
    generator = torch.Generator().manual_seed(1)
    return [torch.rand(size, *shape, generator=generator).to(device) for _ in range(count)]


def toy_data(per_class=6, shape=(3, 8, 8), classes=3):
    """Bytes, NCHW, with the classes interleaved. Each class is its own pattern under noise."""
    generator = torch.Generator().manual_seed(2)
    labels = torch.arange(classes).repeat(per_class)
    patterns = torch.randint(200, (classes, *shape), generator=generator)
    return (patterns[labels] + torch.randint(56, (len(labels), *shape), generator=generator)).byte(), labels


def toy_test(per_class=3, shape=(3, 8, 8), classes=3):
    """Like `toy_data`, but other images than it gives for up to 50 a class."""
    return tuple(each[50 * classes :] for each in toy_data(50 + per_class, shape, classes))


def scenes(count, channels=3, side=16, seed=0):
    """Smooth, like photographs: soft blobs under faint stripes, whose slant is the class, one of six."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(6, (count,), generator=generator)
    blobs = torch.rand(count, channels, 3, 3, generator=generator)
    slants, phases = (labels * torch.pi / 6).view(-1, 1, 1, 1), 7 * torch.rand(count, 1, 1, 1, generator=generator)
    places = torch.arange(side) * 16 / side
    stripes = (0.8 * (slants.cos() * places[:, None] + slants.sin() * places) + phases).sin()
    return 0.15 + 0.7 * nn.functional.interpolate(blobs, side, mode="bilinear") + 0.06 * stripes, labels


def write_folder(folder, images, labels, classes):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (folder / classes[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.permute(1, 2, 0).squeeze(2).numpy()).save(folder / classes[label] / f"{index:03}.png")
    return folder


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def entropy(logits):
    return torch.distributions.Categorical(logits=logits).entropy()


def random_state():
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_available() else []
    numpy = np.random.get_state()
    return (
        [state.tolist() for state in (torch.get_rng_state(), *gpus)],
        numpy[1].tolist(),
        numpy[2],
        random.getstate(),
    )


def linear(num_classes):
    """For 4 x 4 grey images."""
    return nn.Sequential(nn.Flatten(), nn.Linear(16, num_classes))


def host(name):
    """Our module for a host, or a skip. `.ci/run` has an environment with them all, and there this fails instead."""
    if find_spec(name) is None:
        if os.environ.get("SHIFTPLUG_REQUIRE_HOSTS"):
            pytest.fail(f"needs {name}")
        pytest.skip(f"needs the host {name}; see docs/project/development.md", allow_module_level=True)
    return importlib.import_module(f"shiftplug.hosts.{name}")


def snippets(page, heading, language="python"):
    """The code in a section of the manual."""
    section = PAGES[page].read_text().partition(f"# {heading}\n")[2]
    return re.findall(rf"```{language}\n(.*?)```", section.partition("\n## ")[0], re.DOTALL)


@functools.cache
def _trained():
    with seeded(0):
        images, labels = scenes(512)
        layers = nn.Conv2d(3, 12, 5), nn.BatchNorm2d(12), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
        model = nn.Sequential(*layers, nn.BatchNorm1d(12), nn.Linear(12, 6))
        adam = torch.optim.Adam(model.parameters(), 0.02)
        for rows in torch.randint(512, (200, 32)):
            model[0].weight.data -= model[0].weight.data.mean((2, 3), keepdim=True)  # blind to the blobs
            adam.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            adam.step()
    return model.eval()


def drifting(count=25):
    """A model that has learned `scenes`, and two domains of shifted ones. In eights, 25 end in a batch of one."""
    model = copy.deepcopy(_trained())
    (dim, one), (noisy, other) = scenes(count, seed=1), scenes(count, seed=2)
    return model.eval(), {
        "dim": (0.6 * dim, one),
        "noisy": ((noisy + 0.1 * torch.randn_like(noisy)).clamp(0, 1), other),
    }


def evaluated(name, model, domains, protocol="continual", seed=0, **options):
    """What every host must agree with: the report of `evaluate` in batches of eight, and each batch's logits."""
    method = taught(shiftplug.adapt(name, model, seed=seed, **options), next(iter(domains.values()))[0])
    logits = watched(method)
    return shiftplug.evaluate(method, domains, batch_size=8, protocol=protocol), logits


def made_up_labels(images):
    """24 frames like the stream's `images`, but none of them. The brighter half is class 2, and the rest class 0."""
    images = images / 255 if images.dtype == torch.uint8 else images.cpu()
    frames = torch.cat([images.roll(shift, 3) for shift in range(1, 5)])[:24]
    brightness = frames.mean((1, 2, 3))
    return frames, 2 * (brightness > brightness.median()).long()


def taught(method, images):
    """The method; with labels for a stream like `images`, if it waits for some."""
    if hasattr(method, "learn_labels") and not len(method.labelled_hashes):
        output = method.model(images[:2].to(method.model.mean))
        if isinstance(output, torch.Tensor) and output.ndim <= 2:
            frames, labels = made_up_labels(images)
            labels = labels // 2 if output.numel() <= 4 else labels  # a binary model
            method.learn_labels(read_labelled((frames, labels), method))
        else:
            method.learn_labels(contrary_labels(method.model))
    return method


def watched(method):
    logits = []
    method.register_forward_hook(lambda _, images, answer: logits.append(answer))
    return logits


def briefly(name):
    """Options that keep a provider's or a method's run short."""
    (entry,) = registry().matching(name)
    return options_for(entry, {})
