"""`provide`, which runs a data provider, and what it tells the provider about the run."""

import math
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shiftplug._condensation.checkpoints import RunCheckpoint, RunState, claimed_checkpoint
from shiftplug._condensation.class_images import ClassImages, training_shape
from shiftplug._condensation.run_backbones import RunBackbones
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._condensation.sets.contents import require_plain
from shiftplug._condensation.sets.folder_export import SELECTION_VERSION, file_sha256
from shiftplug._core.errors import ShiftplugError, whole_number
from shiftplug._core.files import PathLike, check_writable
from shiftplug._core.limits import check_ipc, check_memory
from shiftplug._core.plugins.registry import registry
from shiftplug._core.processes import ProcessGroup, current_processes
from shiftplug._core.provenance import MADE_FROM, Selection
from shiftplug._core.random_state import seeded
from shiftplug._core.records import environment, json_safe
from shiftplug._core.runtime import (
    Progress,
    choose_device,
    explain_out_of_memory,
    gradients_enabled,
    no_progress,
    without_autocast,
)
from shiftplug._data.datasets import Data, as_classified
from shiftplug._data.image_set import ImageSet
from shiftplug._data.layouts.holdout import Holdout, image_hashes

# The record of which real images a provider selected.


CLASS_ROWS = "class_rows"  # under this key of its provenance, a provider gives each image's row in its class


def selected_rows(made: CondensedSet, counts: Sequence[int], ipc: int, provider: str) -> list[list[int]] | None:
    """For each class, its selected rows in the set's order; a small class keeps all. None for a synthetic set."""
    if (declared := made.provenance.get(CLASS_ROWS)) is None:
        return None
    rows = declared.tolist() if isinstance(declared, Tensor) else declared
    pairs = list(zip(made.labels.tolist(), rows, strict=False)) if isinstance(rows, list | tuple) else []
    fits = all(isinstance(row, int) and 0 <= row < max(counts[label], ipc) for label, row in pairs)
    if not (fits and pairs and len(rows) == len(made)):
        raise ShiftplugError(f"{provider} must give, as {CLASS_ROWS}, each image's row among those of its class")
    found: list[list[int]] = [[] for _ in counts]
    for label, row in pairs:
        found[label].append(row)
    return [list(range(count)) if count < ipc else own for count, own in zip(counts, found, strict=True)]


def describe_selection(data: ImageSet, labels: Tensor, selected: Sequence[Sequence[int]]) -> Selection:
    """`labels` are the set's, which number the classes that `data` has from 0."""
    of_class = data.labels.argsort(stable=True).split(data.labels.unique(return_counts=True)[1].tolist())
    remaining = [iter(own) for own in selected]
    rows = [int(of_class[label][next(remaining[label])]) for label in labels.tolist()]
    record = Selection(version=SELECTION_VERSION, rows=rows)
    if (found := data.files_of(torch.tensor(rows))) is not None:
        folder = found[0].expanduser().resolve()
        paths = [_without_dots(folder / file) for file in found[1]]
        top = os.path.commonpath([folder, *paths])  # a table of labels may name files outside its folder
        record["folder"] = os.path.normpath(found[0] / os.path.relpath(top, folder))
        record["files"] = [path.relative_to(top).as_posix() for path in paths]
        record["sha256"] = list(map(file_sha256, paths))
    return record


def _without_dots(path: Path) -> Path:
    """Any other path keeps its links, so that it still holds in a copy of the folder."""
    return path.parent.resolve() / path.name if ".." in path.parts else path


# Classes that have fewer images than `ipc`. The provider works on repeats of them, and the set gets the real ones.


def check_class_sizes(data: ImageSet, ipc: int, keep_small_classes: bool) -> None:
    if isinstance(data, Holdout) and not data.is_test:
        data.require_every_class()
    present, counts = data.labels.unique(return_counts=True)
    if (fewest := int(counts.min())) < ipc and not keep_small_classes:
        name, held = data.classes[present[counts.argmin()]], " that are not held out" * ("holdout" in data.origin)
        raise ShiftplugError(
            f"class {name!r} has only {fewest} images{held}; lower ipc from {ipc} to {fewest}, or keep "
            f"small classes whole with --keep-small-classes (keep_small_classes=True in Python)"
        )


def with_small_classes_whole(
    made: CondensedSet, data: ClassImages, ipc: int, fit: Callable[[Tensor, Sequence[int]], Tensor]
) -> CondensedSet:
    """`made`, with the real images of each small class in place of its own. `fit` brings them to its size."""
    small = [label for label, count in enumerate(data.counts) if count < ipc]
    if not small:
        return made
    if made.packed:
        warnings.warn("a slot cannot hold a whole image, so this set is kept unpacked", stacklevel=1)
    parts = [
        fit(data.images(label), made.images.shape[2:]) if label in small else made.images[made.labels == label]
        for label in range(len(data))
    ]
    labels = torch.repeat_interleave(torch.tensor([len(part) for part in parts]))
    record = made.provenance | {"whole_classes": [data.classes[label] for label in small]}
    if (soft_labels := made.soft_labels) is not None:
        hard = torch.eye(len(data))
        soft_labels = torch.cat(
            [
                hard[label].expand(len(part), -1) if label in small else soft_labels[made.labels == label]
                for label, part in enumerate(parts)
            ]
        )
    return CondensedSet(torch.cat(parts), labels, provenance=record, whitening=made.whitening, soft_labels=soft_labels)


@dataclass(frozen=True, kw_only=True)
class Run:
    """What a provider is told about its call, and how it resumes and shares the work. `provide` makes it.

    Args:
        seed: The run's seed. The global generators are already seeded from it.
        device: Where to work.
        progress: Call it with the steps done and the steps in all.
        checkpoint: Where unfinished work may be kept, if anywhere.
        plain: The caller trains on images and hard labels alone, so a set with whitening or soft labels is refused.

    Example:
        >>> def means(data, *, ipc, run):
        ...     made = torch.zeros(len(data), *data.shape)
        ...     for label in range(run.restore(made=made), len(data)):
        ...         made[label] = data.images(label).mean(0)
        ...         run.keep(label + 1, made=made)
        ...     return shiftplug.CondensedSet(made, range(len(data)))
        >>> shiftplug.provide(means, train, ipc=1, checkpoint="means.checkpoint")
        CondensedSet(3 images of 3x8x8 in 3 classes)
    """

    seed: int
    device: torch.device
    progress: Progress
    checkpoint: Path | None
    plain: bool = False
    _state: RunCheckpoint = field(
        default_factory=lambda: RunCheckpoint(None, {}, ProcessGroup()), repr=False, compare=False
    )
    _memory_advice: list[str] = field(default_factory=list, repr=False, compare=False)

    def keep(self, step: int, /, **parts: RunState) -> None:
        """Note the state after `step` steps. `parts` are tensors, modules, optimizers and generators, by name.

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

    def if_out_of_memory(self, advice: str) -> None:
        """Give the `advice` that the user gets if memory runs out, such as "lower batch_size"."""
        self._memory_advice[:] = [advice]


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
    keep_small_classes: bool = False,
    **options: Any,
) -> CondensedSet:
    """Turn a data set into a few images for each class.

    Args:
        provider: A registered name, or a factory. `shiftplug plugins` lists the names.
        data: Any Dataset of images and labels, or `(images, labels)` as arrays.
        ipc: Images per class in the result.
        seed: The same seed gives the same set.
        device: Where to work. Left out, a CUDA GPU if there is one.
        progress: Called with the steps done and the steps in all.
        checkpoint: A file for unfinished work. The same call continues from it, and deletes it at the end.
        keep_small_classes: A class with fewer than `ipc` images keeps all its real ones. Left out, it is refused.
        **options: The provider's own. An unknown one is refused, with the valid names.

    Returns:
        A `CondensedSet` of (classes * ipc, C, H, W) images, with the data's own labels.

    Example:
        >>> shiftplug.provide("random", train, ipc=2)
        CondensedSet(6 images of 3x8x8 in 3 classes)
    """
    call = providing(provider, data, options, ipc, seed, device, progress, checkpoint, keep_small_classes)
    with claimed_checkpoint(checkpoint), call as small:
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
    keep_small_classes: bool = False,
    before_reading: Callable[[], None] = lambda: None,
    *,
    plain: bool = False,
) -> Iterator[CondensedSet]:
    """`provide`, with the checkpoint kept until the block has saved the set. `before_reading` follows the checks."""
    declared = None
    if isinstance(provider, str):
        entry = registry().select("provider", provider)
        options, factory, declared = entry.check(options), entry.load(), entry.options
        name, owner = entry.name, {"owner": f"{entry.owner} {entry.version}"}
    else:
        factory, name, owner = provider, getattr(provider, "__name__", type(provider).__name__), {}
    ipc, seed, processes = check_ipc(ipc), whole_number("seed", seed, least=0), current_processes()
    on, path = choose_device(processes.device(device)), None if checkpoint is None else Path(checkpoint)

    advice: list[str] = []
    explained = partial(explain_out_of_memory, lambda: "; or ".join([*advice, "lower ipc, or give a smaller size"]))

    with explained(), without_autocast(on):
        backbones = RunBackbones.of(declared, options, on)

    # A user's Dataset may draw random numbers.
    with explained(), gradients_enabled(), without_autocast(on), seeded(seed, 0):
        source = as_classified(data)
        present, counts = source.labels.unique(return_counts=True)
        check_class_sizes(source, ipc, keep_small_classes)
        source = backbones.reading(source)
        shape = (len(present) * ipc, *backbones.largest_shape(training_shape(source)))
        check_memory(shape, f"a set of {shape[0]:,} images", "lower ipc, or give a smaller size")
        if path is not None and processes.rank == 0:  # the set, and a checkpoint with two moments of each pixel
            check_writable(path, room=4 * 4 * math.prod(shape))
        before_reading()
        by_class, hashes = ClassImages(source), image_hashes(source)
    record: dict[str, Any] = {"provider": name, "ipc": ipc, "options": dict(options), "seed": seed}
    record["options"] |= backbones.recorded_options
    identity: dict[str, Any] = {"data": by_class.identity, "classes": by_class.classes, "plain": plain}
    identity |= backbones.identity(entry if isinstance(provider, str) else provider, options)
    state = RunCheckpoint(path, record | identity, processes)
    state.check_same_run()
    progress = progress or no_progress
    run = Run(
        seed=seed, device=on, progress=progress, checkpoint=path, plain=plain, _state=state, _memory_advice=advice
    )
    filled = by_class if counts.min() >= ipc else by_class._filled_to(ipc)

    with state.saved_on_failure():
        with explained(), gradients_enabled(), without_autocast(on), seeded(seed, 1, device=on):
            made = factory(filled, ipc=ipc, run=run, **backbones.factory_options(options))
        if not isinstance(made, CondensedSet) or made.labels.max() >= len(present):
            raise ShiftplugError(f"{name} did not return a CondensedSet of the data's classes")
        if plain:
            require_plain(made, "this host")
        rows = selected_rows(made, by_class.counts, ipc, name)
        made = with_small_classes_whole(made, by_class, ipc, backbones.fit)
        record |= owner | backbones.provenance | {"code": identity["code"]}
        if rows is not None:
            record["selected"] = describe_selection(source, made.labels, rows)
        own = {key: value for key, value in made.provenance.items() if key != CLASS_ROWS}
        record |= {
            "options": record["options"] | made.provenance.get("options", {}) | backbones.recorded_options,
            "data": source.origin | {"images": len(source), "sha256": by_class.sha256},
            MADE_FROM: " ".join(sorted(set(hashes))),
            "seconds": round(state.seconds, 3),
            "processes": processes.size,
        }
        # The provider numbers the classes that are present from 0. The caller gets the data's own labels back.
        if (soft_labels := made.soft_labels) is not None:
            columns = present[: len(made.classes)]
            soft_labels = torch.zeros(len(made), len(source.classes)).index_copy(1, columns, soft_labels)
        yield CondensedSet(
            made.slots,
            present[made.slot_labels],
            source.classes,
            mean=by_class.mean,
            std=by_class.std,
            provenance=json_safe(own | record | environment(on)),
            packed=made.packed,
            whitening=made.whitening,
            soft_labels=soft_labels,
        )
