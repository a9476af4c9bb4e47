"""`provide`, which runs a data provider, and what it tells the provider about the run."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shiftplug._condensation.checkpoints import RunCheckpoint, RunState
from shiftplug._condensation.class_images import ClassImages
from shiftplug._condensation.processes import ProcessGroup, current_processes
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._condensation.stored_images import training_shape
from shiftplug._core.errors import ShiftplugError, whole_number
from shiftplug._core.files import PathLike, check_writable
from shiftplug._core.limits import check_ipc, check_memory
from shiftplug._core.plugins.registry import registry
from shiftplug._core.random_state import seeded
from shiftplug._core.records import environment, json_safe
from shiftplug._core.runtime import Progress, choose_device, gradients_enabled, no_progress, without_autocast
from shiftplug._data.datasets import Data, as_image_set


@dataclass(frozen=True, kw_only=True)
class Run:
    """The circumstances of one call of a provider."""

    seed: int
    device: torch.device
    progress: Progress  # call it with the steps done and the steps in all
    checkpoint: Path | None  # where unfinished work may be kept, if anywhere
    _state: RunCheckpoint = field(
        default_factory=lambda: RunCheckpoint(None, {}, ProcessGroup()), repr=False, compare=False
    )

    def keep(self, step: int, /, **parts: RunState) -> None:
        """Note the state after `step` steps: tensors, modules, optimizers and generators, by name.

        It is written every ten seconds, and when the run fails or is interrupted.
        """
        self._state.keep(step, parts)

    def restore(self, /, **parts: RunState) -> int:
        """Fill `parts` with what an interrupted run kept under those names, and return its step; or else 0."""
        return self._state.restore(parts)

    def share(self, count: int) -> range:
        """Which of `count` classes are this process's to work on. On its own, all of them."""
        return self._state.processes.share(count)

    def total(self, values: Tensor) -> Tensor:
        """The sum of `values` over all the processes, each of which must make this call."""
        return self._state.processes.total(values)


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

    `provider` is a registered name, or a factory. Further keywords are its options. Unfinished work is kept in the
    file `checkpoint`, from which the same call continues; the file is deleted at the end.
    """
    with providing(provider, data, options, ipc, seed, device, progress, checkpoint) as small:
        return small


@contextmanager
def providing(
    provider: str | Callable[..., CondensedSet],
    data: Data,
    options: Mapping[str, Any],
    ipc: int,
    seed: int,
    device: str | torch.device | None,
    progress: Progress | None,
    checkpoint: PathLike | None,
) -> Iterator[CondensedSet]:
    """`provide`, with the checkpoint kept until the block has saved the set."""
    if isinstance(provider, str):
        entry = registry().select("provider", provider)
        options, factory = entry.check(options), entry.load()
        name, owner = entry.name, {"owner": f"{entry.owner} {entry.version}"}
    else:
        factory, name, owner = provider, getattr(provider, "__name__", type(provider).__name__), {}
    ipc, seed, processes = check_ipc(ipc), whole_number("seed", seed, least=0), current_processes()
    on, path = choose_device(processes.device(device)), None if checkpoint is None else Path(checkpoint)

    with gradients_enabled(), without_autocast(on), seeded(seed, 0):  # a user's Dataset may draw random numbers
        source = as_image_set(data)
        present, counts = source.labels.unique(return_counts=True)
        if (fewest := int(counts.min())) < ipc:
            smallest = source.classes[present[counts.argmin()]]
            raise ShiftplugError(f"class {smallest!r} has only {fewest} images; lower ipc from {ipc} to {fewest}")
        shape = (len(present) * ipc, *training_shape(source))
        check_memory(shape, f"a set of {shape[0]:,} images", "lower ipc, or give a smaller size")
        if path is not None and processes.rank == 0:  # the set, and a checkpoint with two moments of each pixel
            check_writable(path, room=4 * 4 * math.prod(shape))
        by_class = ClassImages(source)
    record: dict[str, Any] = {"provider": name, "ipc": ipc, "options": dict(options), "seed": seed}
    state = RunCheckpoint(path, record | {"data": by_class.identity}, processes)
    state.check_same_run()
    run = Run(seed=seed, device=on, progress=progress or no_progress, checkpoint=path, _state=state)

    with state.saved_on_failure():
        with gradients_enabled(), without_autocast(on), seeded(seed, 1, device=on):
            made = factory(by_class, ipc=ipc, run=run, **options)
        if not isinstance(made, CondensedSet) or made.labels.max() >= len(present):
            raise ShiftplugError(f"{name} did not return a CondensedSet of the data's classes")
        record |= owner | {
            "options": record["options"] | made.provenance.get("options", {}),
            "data": source.origin | {"images": len(source), "sha256": by_class.sha256},
            "seconds": round(state.seconds, 3),
            "processes": processes.size,
        }
        # The provider numbers the classes that are present from 0. The caller gets the data's own labels back.
        yield CondensedSet(
            made.slots,
            present[made.slot_labels],
            source.classes,
            mean=by_class.mean,
            std=by_class.std,
            provenance=json_safe(made.provenance | record | environment(on)),
            packed=made.packed,
        )
