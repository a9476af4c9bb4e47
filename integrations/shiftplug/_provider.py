"""`provide`, which runs a data provider, and what it tells the provider about the run."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from shiftplug._errors import ShiftplugError, whole_number
from shiftplug._files import PathLike
from shiftplug._records import environment, plain
from shiftplug._registry import registry
from shiftplug._runtime import Progress, choose_device, learning, no_progress, seeded
from shiftplug.data._by_class import ClassImages
from shiftplug.data._condensed import CondensedSet
from shiftplug.data._wrap import Data, as_image_set


@dataclass(frozen=True, kw_only=True)
class Run:
    """The circumstances of one call of a provider."""

    seed: int
    device: torch.device
    progress: Progress  # call it with the steps done and the steps in all
    checkpoint: Path | None  # where unfinished work may be kept, if anywhere


def provide(
    provider: str | Callable[..., CondensedSet],
    data: Data,
    /,
    *,
    ipc: int,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: Progress | None = None,
    checkpoint: PathLike | None = None,
    **options: Any,
) -> CondensedSet:
    """Turn `data`, any Dataset or `(images, labels)`, into `ipc` images for each class.

    `provider` is a registered name, or a factory. Further keywords are its options.
    """
    if isinstance(provider, str):
        entry = registry().select("provider", provider)
        options, factory = entry.check(options), entry.load()
        record = {"provider": entry.name, "owner": f"{entry.owner} {entry.version}"}
    else:
        factory, record = provider, {"provider": getattr(provider, "__name__", type(provider).__name__)}
    ipc = whole_number("ipc", ipc)
    run = Run(
        seed=whole_number("seed", seed, least=0),
        device=choose_device(device),
        progress=progress or no_progress,
        checkpoint=None if checkpoint is None else Path(checkpoint),
    )

    with learning(), seeded(run.seed, 0):  # a user's Dataset may draw random numbers
        source = as_image_set(data)
        present, counts = source.labels.unique(return_counts=True)
        if (fewest := int(counts.min())) < ipc:
            name = source.classes[present[counts.argmin()]]
            raise ShiftplugError(f"class {name!r} has only {fewest} images; lower ipc from {ipc} to {fewest}")
        by_class = ClassImages(source)
    started = time.perf_counter()
    with learning(), seeded(run.seed, 1, device=run.device):
        made = factory(by_class, ipc=ipc, run=run, **options)
    if not isinstance(made, CondensedSet) or made.labels.max() >= len(present):
        raise ShiftplugError(f"{record['provider']} did not return a CondensedSet of the data's classes")

    provenance = (
        made.provenance
        | record
        | {
            "ipc": ipc,
            "options": options | made.provenance.get("options", {}),
            "seed": run.seed,
            "data": source.origin | {"images": len(source), "sha256": by_class.sha256},
            "seconds": round(time.perf_counter() - started, 3),
            **environment(run.device),
        }
    )
    # The provider numbers the classes that are present from 0. The caller gets the data's own labels back.
    return CondensedSet(
        made.images,
        present[made.labels],
        source.classes,
        mean=by_class.mean,
        std=by_class.std,
        provenance=plain(provenance),
    )
