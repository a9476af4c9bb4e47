"""The condensation paper's score: train a fresh network on the small set, and test it on real images."""

import itertools
import statistics
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from shiftplug._errors import ShiftplugError, some, whole_number
from shiftplug._records import environment, fingerprint, plain
from shiftplug._runtime import Progress, choose_device, learning, no_progress, seeded
from shiftplug.data._condensed import CondensedSet
from shiftplug.data._folders import FolderSet
from shiftplug.data._sets import ImageSet, as_float
from shiftplug.data._wrap import Data, as_image_set
from shiftplug.evaluation._results import Score
from shiftplug.toolkit import build_network, crop_scale_rotate, normalize, train_epoch
from shiftplug.toolkit._networks import check_arch

_AUGMENTATIONS = {"none": None, "crop-scale-rotate": crop_scale_rotate}
_SGD: dict[str, Any] = {"lr": 0.01, "momentum": 0.9, "weight_decay": 5e-4}
_BATCH_SIZE = 256
_TEST_PIXELS = 2**15  # in one test batch: few enough to stay in a CPU's cache


def score(
    small: CondensedSet,
    test: Data,
    *,
    arch: str = "convnet",
    networks: int = 1,
    augment: str | None = None,
    epochs: int | None = None,
    limit: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: Progress | None = None,
) -> Score:
    """Train `networks` fresh networks on `small`, and test each on `test`, or on `limit` of its images.

    Left out, `augment` and `epochs` are the paper's: "crop-scale-rotate" and 1,000 for the data set named
    mnist; "none" and 300 for any other.
    """
    if not isinstance(small, CondensedSet):
        raise ShiftplugError(f"score takes a CondensedSet, not {type(small).__name__}; see CondensedSet.load")
    check_arch(arch)
    if augment is not None and augment not in _AUGMENTATIONS:
        raise ShiftplugError(f"unknown augmentation {augment!r}; augmentations: {', '.join(_AUGMENTATIONS)}")
    networks, seed = whole_number("networks", networks), whole_number("seed", seed, least=0)
    epochs = None if epochs is None else whole_number("epochs", epochs)
    limit = None if limit is None else whole_number("limit", limit)
    on = choose_device(device)

    with seeded(seed, 0):
        real = _fitted(as_image_set(test), small)
        rows = real.order()[:limit].sort().values
        real_labels, real_images = _labels_in(small, real, rows), real.read(rows)
    if real_images.shape[1:] != small.images.shape[1:]:
        ours, theirs = (" x ".join(map(str, x.shape[1:])) for x in (small.images, real_images))
        raise ShiftplugError(f"the set's images are {ours}, but those of {real.origin['source']} are {theirs}")
    made_from = small.provenance.get("data", {})
    if made_from.get("sha256") == fingerprint(real_images[real_labels == k] for k in real_labels.unique()):
        warnings.warn("the test images are those that the set was made from; accuracy will look high", stacklevel=2)
    if augment is None:
        augment = "crop-scale-rotate" if "mnist" in (real.origin["source"], made_from.get("source")) else "none"
    epochs = epochs or (300 if augment == "none" else 1000)

    test_batch = max(1, _TEST_PIXELS // small.images[0, 0].numel())
    batches = list(zip(real_images.to(on).split(test_batch), real_labels.to(on).split(test_batch), strict=True))
    done, total, report = itertools.count(1), networks * (epochs + len(batches)), progress or no_progress

    def tick() -> None:
        report(next(done), total)

    accuracies = []
    for index in range(networks):
        with learning(), seeded(seed, 1, index, device=on):
            network = _trained(arch, small, on, augment, epochs, tick)
        accuracies.append(100 * _correct(network, small, batches, tick) / len(rows))

    provenance = {
        "set": small.provenance | {"images": len(small), "sha256": fingerprint([small.images, small.labels])},
        "data": real.origin | {"images": len(rows), "sha256": fingerprint([real_images, real_labels])},
        "preprocessing": {"mean": small.mean, "std": small.std},
        "seed": seed,
    }
    return Score(
        arch=arch,
        accuracy=statistics.fmean(accuracies),
        std=statistics.stdev(accuracies) if networks > 1 else None,
        accuracies=accuracies,
        protocol={"augment": augment, "epochs": epochs, "batch_size": _BATCH_SIZE, **_SGD},
        provenance=plain(provenance | environment(on)),
    )


def _fitted(real: ImageSet, small: CondensedSet) -> ImageSet:
    """Image files are read at the set's shape. Arrays are resized only if the set's own data was."""
    channels, height, width = small.images.shape[1:]
    if isinstance(real, FolderSet) or "size" in small.provenance.get("data", {}):
        return real.fitted(replace(real.preprocessing, size=(height, width), channels=channels))
    return real


def _labels_in(small: CondensedSet, real: ImageSet, rows: Tensor) -> Tensor:
    """The test labels as outputs of a network that has one for each class of the set.

    Classes are paired by name, since a test folder may lack one. Where a side has only numbers, by label.
    """
    present = small.labels.unique().tolist()
    named = all(
        len(set(names)) == len(names) and not "".join(names).isdecimal() for names in (small.classes, real.classes)
    )
    outputs = {small.classes[label] if named else label: output for output, label in enumerate(present)}
    keys = [real.classes[label] if named else label for label in real.labels[rows].tolist()]
    if unknown := set(keys) - outputs.keys():
        raise ShiftplugError(f"the set has no image of these test classes: {some(sorted(map(repr, unknown)))}")
    return torch.tensor([outputs[key] for key in keys])


def _trained(
    arch: str, small: CondensedSet, device: torch.device, augment: str, epochs: int, tick: Callable[[], None]
) -> nn.Module:
    present, labels = small.labels.to(device).unique(return_inverse=True)
    images = normalize(small.images, small.mean, small.std).to(device)
    channels, height, width = images.shape[1:]
    network = build_network(arch, (channels, height, width), len(present)).to(device)
    optimizer = torch.optim.SGD(network.parameters(), **_SGD)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [(epochs + 1) // 2], gamma=0.1)
    for _ in range(epochs):
        train_epoch(network, optimizer, images, labels, batch_size=_BATCH_SIZE, augment=_AUGMENTATIONS[augment])
        schedule.step()
        tick()
    if not all(parameter.isfinite().all() for parameter in network.parameters()):
        raise ShiftplugError(f"training {arch} on the set diverged, so it has no score")
    return network.eval()


@torch.no_grad()
def _correct(
    network: nn.Module, small: CondensedSet, batches: list[tuple[Tensor, Tensor]], tick: Callable[[], None]
) -> int:
    correct = 0
    for images, labels in batches:
        correct += int((network(normalize(as_float(images), small.mean, small.std)).argmax(dim=1) == labels).sum())
        tick()
    return correct
