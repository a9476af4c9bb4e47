"""The contract of a provider. `provide` keeps the rest of it: the labels, the record and the global generators."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from shiftplug._runtime import seeded
from shiftplug.contract._lines import require, same
from shiftplug.data._condensed import CondensedSet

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
    require(given == tuple(shape), f"from images of {tuple(shape)} it made images of {given}")


def size(it: ProviderUnderTest) -> None:
    """It returns a CondensedSet with ipc images of each class, in the data's shape"""
    for shape in [(3, 28, 28), (1, 28, 20), (1, 30, 30), (3, 32, 48), (1, 8, 8), (1, 5, 4)]:
        _require_whole(it.made(_data(shape, (3, 3, 3))), shape)


def uneven(it: ProviderUnderTest) -> None:
    """It takes classes of unequal size, down to ipc images"""
    _require_whole(it.made(_data(counts=(9, _IPC, 5))), (3, 8, 8))


def scale(it: ProviderUnderTest) -> None:
    """Its images are on the scale of the data, not normalised"""
    images, labels = _data()
    made = it.made((0.8 + images / 25_500, labels)).images
    require((made - 0.805).abs().max() < 0.05, f"pixels of 0.80 to 0.81 gave {made.min():.2f} to {made.max():.2f}")


def seed(it: ProviderUnderTest) -> None:
    """The same seed gives the same set, under inference_mode too"""
    first = it.made(_data(), seed=3)
    with seeded(99), torch.inference_mode():
        second = it.made(_data(), seed=3)
    same([second.images, second.labels], [first.images, first.labels], "a second run gave another set")


def progress(it: ProviderUnderTest) -> None:
    """Any progress that it reports rises, and reaches the end"""
    calls: list[tuple[int, int]] = []
    it.made(_data(), progress=lambda done, total: calls.append((done, total)))
    require(calls == sorted(calls), "the steps done went down")
    require(not calls or calls[-1][0] == calls[-1][1], f"its last report was {calls[-1:]}")


def resumes(it: ProviderUnderTest) -> None:
    """Stopped halfway and called again, it gives the set of an unbroken run"""

    def stop(done: int, total: int) -> None:
        if 2 * done >= total:
            raise _Stop

    expected = it.made(_data()).images
    with tempfile.TemporaryDirectory(prefix="shiftplug-") as folder:
        try:
            it.made(_data(), checkpoint=Path(folder, "run"), progress=stop)
        except _Stop:
            resumed = it.made(_data(), checkpoint=Path(folder, "run")).images
            same(resumed, expected, "it gave another set; does run.keep have all its state?")


LINES = (size, uneven, scale, seed, progress, resumes)
