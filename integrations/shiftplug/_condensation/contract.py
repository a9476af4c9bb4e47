"""The contract of a provider. `provide` keeps the rest of it: the labels, the record and the global generators."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._core.plugins.contract import require, require_same
from shiftplug._core.random_state import seeded

_CLASSES, _IPC = 3, 2


@dataclass(frozen=True)
class ProviderUnderTest:
    build: Callable[..., CondensedSet]  # `provide`, with its name and options given
    device: torch.device

    def made(self, data: tuple[Tensor, Tensor], **given: object) -> CondensedSet:
        return self.build(data, ipc=_IPC, device=self.device, **given)


class _Stop(BaseException):
    """As Ctrl-C."""


def _data(shape: Sequence[int] = (3, 8, 8), counts: Sequence[int] = (6, 6, 6)) -> tuple[Tensor, Tensor]:
    """Bytes. Each class is its own pattern under noise."""
    with seeded(2):
        labels = torch.arange(_CLASSES).repeat_interleave(torch.tensor(counts))
        patterns, noise = torch.randint(200, (_CLASSES, *shape)), torch.randint(56, (len(labels), *shape))
    return (patterns[labels] + noise).byte(), labels


def _require_whole(small: CondensedSet, shape: Sequence[int]) -> None:
    counts, given = small.slot_labels.bincount(minlength=_CLASSES).tolist(), tuple(small.slots.shape[1:])
    require(counts == [_IPC] * _CLASSES, f"at ipc {_IPC}, it gave its classes {counts} images")
    sizes = [each["preprocessing"]["size"] for each in small.provenance.get("backbones", ())]
    allowed = [tuple(shape), *((shape[0], *size) for size in sizes if size)]
    require(given in allowed, f"from images of {tuple(shape)} it made images of {given}")


def size(subject: ProviderUnderTest) -> None:
    """It returns a CondensedSet with ipc images of each class, in the data's shape or at its backbone's size"""
    for shape in [(3, 28, 28), (1, 28, 20), (1, 30, 30), (3, 32, 48), (1, 8, 8), (1, 5, 4)]:
        _require_whole(subject.made(_data(shape, (3, 3, 3))), shape)


def uneven(subject: ProviderUnderTest) -> None:
    """It takes classes of unequal size, down to ipc images"""
    _require_whole(subject.made(_data(counts=(9, _IPC, 5))), (3, 8, 8))


def scale(subject: ProviderUnderTest) -> None:
    """Its images are on the scale of the data, not normalised"""
    images, labels = _data()
    made = subject.made((0.8 + images / 25_500, labels)).images
    require((made - 0.805).abs().max() < 0.05, f"pixels of 0.80 to 0.81 gave {made.min():.2f} to {made.max():.2f}")


def seed(subject: ProviderUnderTest) -> None:
    """The same seed gives the same set, under inference_mode and autocast too"""
    first = subject.made(_data(), seed=3)
    with seeded(99), torch.inference_mode(), torch.autocast(subject.device.type):
        second = subject.made(_data(), seed=3)
    require_same([second.images, second.labels], [first.images, first.labels], "a second run gave another set")


def progress(subject: ProviderUnderTest) -> None:
    """Any progress that it reports rises, and reaches the end"""
    calls: list[tuple[int, int]] = []
    subject.made(_data(), progress=lambda done, total: calls.append((done, total)))
    require(calls == sorted(calls), "the steps done went down")
    require(not calls or calls[-1][0] == calls[-1][1], f"its last report was {calls[-1:]}")


def resumes(subject: ProviderUnderTest) -> None:
    """Stopped halfway and called again, it gives the set of an unbroken run"""

    def stop(done: int, total: int) -> None:
        if 2 * done >= total:
            raise _Stop

    expected = subject.made(_data()).images
    with tempfile.TemporaryDirectory(prefix="shiftplug-") as folder:
        try:
            subject.made(_data(), checkpoint=Path(folder, "run"), progress=stop)
        except _Stop:
            resumed = subject.made(_data(), checkpoint=Path(folder, "run")).images
            require_same(resumed, expected, "it gave another set; does run.keep have all its state?")


LINES = (size, uneven, scale, seed, progress, resumes)
