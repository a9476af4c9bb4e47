"""The files that `shiftplug condense` writes. A set is saved before its checkpoint is deleted."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import Any, cast

from shiftplug._condensation.checkpoints import claimed_checkpoint
from shiftplug._condensation.command.advice import ProviderAdvice, are_photographs
from shiftplug._condensation.command.contact_sheet import draw_sheet, sheet_path
from shiftplug._condensation.provide import providing
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._condensation.sets.contents import fields_of
from shiftplug._condensation.sets.paths import checkpoint_path
from shiftplug._condensation.stored_images import training_shape
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.limits import TooLargeToTrain
from shiftplug._core.processes import sharded
from shiftplug._core.provenance import MADE_FROM, SetRecord
from shiftplug._core.runtime import ProgressBar
from shiftplug._data.image_set import ImageSet
from shiftplug._reports.plots.score_plots import save_loss_plot

_LARGE_SIDE = 128  # pixels
_MANY_FILES = 1000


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
    with sharded() as rank, claimed_checkpoint(checkpoint), ExitStack() as until_saved:
        announce = cache((lambda: None) if rank else announce)
        if train.fits_any_shape and len(train) > _MANY_FILES:
            announce()
        with bar("Condensing") as advance:

            def progress(done: int, total: int) -> None:
                announce()
                advance(done, total)

            def before_reading() -> None:
                if not rank and are_photographs(train):
                    announce()
                    advise(advice)

            report = None if rank else progress
            call = providing(
                provider, train, options, ipc, seed, device, report, checkpoint, keep_small_classes, before_reading
            )
            small = until_saved.enter_context(call)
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
    """Write both files, and return their entry for a results file."""
    sheet = sheet_path(out)
    small.save(out)
    draw_sheet(small, sheet, out.name)
    return {
        "file": str(out),
        "sheet": str(sheet),
        "classes": len(small.labels.unique()),
        "images": len(small),
        "packed": small.packed,
        "shape": list(small.images.shape[1:]),
        "provenance": {key: value for key, value in fields_of(small)["provenance"].items() if key != MADE_FROM},
    }
