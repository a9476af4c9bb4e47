"""The files that `shiftplug condense` writes. A set is saved before its checkpoint is deleted."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self, cast

import torch

from shiftplug._condensation.checkpoints import claimed_checkpoint
from shiftplug._condensation.class_images import training_shape
from shiftplug._condensation.provide import providing
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._condensation.sets.contents import fields_of
from shiftplug._condensation.sets.paths import checkpoint_path, contact_sheet_path
from shiftplug._condensation.settings import DEFAULT_BACKBONE
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.limits import TooLargeToTrain
from shiftplug._core.plugins.backbone_options import takes_backbone
from shiftplug._core.plugins.options import list_options
from shiftplug._core.plugins.registry import Entry, registry
from shiftplug._core.processes import sharded
from shiftplug._core.provenance import MADE_FROM, SetRecord
from shiftplug._core.runtime import ProgressBar
from shiftplug._data.image_set import ImageSet
from shiftplug._reports.own_files import free_path, shows
from shiftplug._reports.plots.score_plots import save_contact_sheet, save_loss_plot

_PHOTOGRAPH_SIDE = 64  # pixels, as satellite tiles have; CIFAR and the digits have 32 or fewer
_LARGE_SIDE = 128
_MANY_FILES = 1000  # take long enough to decode that the data's summary comes first


def are_photographs(data: ImageSet) -> bool:
    """By the size that a few images are stored at, whatever size they are to be read at."""
    rows = torch.linspace(0, len(data) - 1, 3, dtype=torch.float64).long().unique()
    return any(min(image.shape[:2]) >= _PHOTOGRAPH_SIDE for image in data.stored_images(rows))


@dataclass(frozen=True)
class ProviderAdvice:
    """Which providers suit which kind of training. Only photographs raise the question."""

    provider: str
    has_backbone: bool  # in this run
    for_pretrained: str
    for_scratch: str

    @classmethod
    def of(cls, provider: str, options: Mapping[str, Any]) -> Self:
        """A provider suits pretrained networks when it has a backbone, and training from scratch when it has none."""
        entry = registry().select("provider", provider)
        entries = [each for each in registry().entries if each.kind == "provider"]
        always = list(filter(_has_default_backbone, entries))
        others = [each for each in entries if each not in always]
        ways = [_names(always)] if always else []
        if optional := list(filter(takes_backbone, others)):
            ways.append(f"{_names(optional)} with -o backbone={DEFAULT_BACKBONE}")
        has_backbone = takes_backbone(entry) and entry.check(options)["backbone"] not in (None, [], ())
        return cls(entry.name, has_backbone, "; or ".join(ways), _names(others))

    @property
    def on_this_run(self) -> str:
        if self.has_backbone:
            return f"{self.provider} has a backbone here, so this set is for a pretrained network."
        return (
            f"{self.provider} has no backbone here, so this set is for training from scratch. "
            "A pretrained network can score near chance on small or synthetic images made this way."
        )


def _has_default_backbone(entry: Entry) -> bool:
    return takes_backbone(entry) and list_options(entry.options)["backbone"].default is not None


def _names(entries: list[Entry]) -> str:
    *most, last = list(dict.fromkeys(each.name for each in entries)) or ["none"]
    return f"{', '.join(most)} or {last}" if most else last


def condense_to_file(
    provider: str,
    train: ImageSet,
    out: Path,
    *,
    ipc: int,
    keep_small_classes: bool,
    options: Mapping[str, Any],
    seed: int,
    device: str | None,
    plot: Path | None,
    bar: ProgressBar,
    announce: Callable[[], None],
    advise: Callable[[ProviderAdvice], None],
) -> dict[str, Any] | None:
    """The set's entry for a results file. Under `torchrun`, only the first process saves, and the others get None.

    `announce` is called once, before the first long work: decoding many files, or else the provider's steps.
    If the images are photographs, `advise` is called too, before they are decoded.
    """
    advice = ProviderAdvice.of(provider, options)
    if not advice.has_backbone:
        _check_size(train, advice)
    checkpoint = checkpoint_path(out)
    announce = cache(announce)
    with sharded() as rank, claimed_checkpoint(checkpoint), ExitStack() as until_saved:
        with bar("Condensing") as advance:

            def progress(done: int, total: int) -> None:
                announce()
                advance(done, total)

            def before_reading() -> None:
                photographs = not rank and are_photographs(train)
                if photographs or (not rank and train.fits_any_shape and len(train) > _MANY_FILES):
                    announce()
                if photographs:
                    advise(advice)

            how = ipc, seed, device, None if rank else progress, checkpoint, keep_small_classes
            small = until_saved.enter_context(providing(provider, train, options, *how, before_reading))
        if rank:
            return None
        announce()
        saved = save_with_contact_sheet(small, out)
    if plot is not None and small.provenance.get("loss"):
        save_loss_plot(cast(SetRecord, small.provenance), plot)
    elif plot is not None:
        warnings.warn(f"{small.provenance['provider']} recorded no loss, so {plot} is not written", stacklevel=1)
    return saved


def _check_size(train: ImageSet, advice: ProviderAdvice) -> None:
    try:
        _, height, width = training_shape(train)
    except TooLargeToTrain as error:  # a size alone would lead to a set that is of no use to a pretrained network
        raise ShiftplugError(f"{error}; or, for a pretrained network, choose {advice.for_pretrained}") from None
    if "size" not in train.origin and max(height, width) > _LARGE_SIDE:
        warnings.warn(
            f"the images are {height} x {width}, and the time grows with the pixels; see --size", stacklevel=1
        )


def save_with_contact_sheet(small: CondensedSet, out: Path) -> dict[str, Any]:
    """Write both files, and return their entry for a results file. A sheet replaces only one of the same file."""
    sheet = free_path(contact_sheet_path(out), lambda path: shows(path, out.name))
    small.save(out)
    provider, slots = small.provenance.get("provider", "set"), len(small.slots) if small.packed else None
    save_contact_sheet(small.images, small.labels, small.classes, provider, slots, sheet, out.name)
    return {
        "file": str(out),
        "sheet": str(sheet),
        "classes": len(small.labels.unique()),
        "images": len(small),
        "packed": small.packed,
        "shape": list(small.images.shape[1:]),
        "provenance": {key: value for key, value in fields_of(small)["provenance"].items() if key != MADE_FROM},
    }
