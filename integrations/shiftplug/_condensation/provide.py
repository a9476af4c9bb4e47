"""`provide`, which runs a data provider, and what it tells the provider about the run."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from shiftplug._condensation.checkpoints import RunCheckpoint, RunState, claimed_checkpoint
from shiftplug._condensation.class_images import ClassImages, training_shape
from shiftplug._condensation.likeness import OnLookAlike, check_likeness, warn_of_small_classes
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._condensation.sets.files import require_plain
from shiftplug._condensation.sets.folder_export import describe_selection
from shiftplug._condensation.settings import is_coreset
from shiftplug._core.errors import ShiftplugError, whole_number
from shiftplug._core.files import PathLike, check_writable
from shiftplug._core.fingerprints import code_fingerprint, content_fingerprint, key_digest
from shiftplug._core.limits import check_ipc, check_memory
from shiftplug._core.plugins.backbone_options import BackboneOptions
from shiftplug._core.plugins.registry import Entry, registry
from shiftplug._core.processes import ProcessGroup, current_processes
from shiftplug._core.provenance import MADE_FROM, SHOWS_REAL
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
from shiftplug._data.layouts.holdout import Holdout, hashed
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._models.backbone import Backbone, load_backbones

CLASS_ROWS = "class_rows"  # under this key of its provenance, a provider gives each real image's row in its class
_SMALLER = "lower ipc, or give a smaller size"

_LOADING = [each.name for each in fields(BackboneOptions)]  # the options that choose and load backbones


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
        A `CondensedSet` of (classes * ipc, C, H, W) images, with the data's own labels. If it was meant to show no
        real image and has a look-alike of one, there is a warning, and its provenance has `look_alike_classes`.

    Example:
        >>> shiftplug.provide("random", train, ipc=2)
        CondensedSet(6 images of 3x8x8 in 3 classes)
    """
    how = ipc, seed, device, progress, checkpoint, keep_small_classes
    with claimed_checkpoint(checkpoint), providing(provider, data, options, *how, look_alikes="warn") as small:
        return small


@contextmanager
def providing(
    provider: str | Callable[..., CondensedSet],
    data: Data,
    options: Mapping[str, Any],
    ipc: int,
    seed: int,
    device: str | torch.device | None,
    progress: Progress | None = None,
    checkpoint: PathLike | None = None,
    keep_small_classes: bool = False,
    before_reading: Callable[[], None] = lambda: None,
    *,
    plain: bool = False,
    decoded: ClassImages | None = None,
    look_alikes: OnLookAlike = "ignore",
) -> Iterator[CondensedSet]:
    """`provide`, with the checkpoint kept until the block has saved the set.

    `before_reading` is called after the checks. A caller that makes several sets gives `data` already `decoded`.
    A caller that only trains on the set ignores `look_alikes`, and is spared the check.
    """
    entry = registry().select("provider", provider) if isinstance(provider, str) else None
    options = entry.check(options) if entry else options
    factory: Any = entry.load() if entry else provider
    name = entry.name if entry else getattr(provider, "__name__", type(provider).__name__)
    ipc, seed, processes = check_ipc(ipc), whole_number("seed", seed, least=0), current_processes()
    on, path = choose_device(processes.device(device)), None if checkpoint is None else Path(checkpoint)
    advice: list[str] = []
    explained = partial(explain_out_of_memory, lambda: "; or ".join([*advice, _SMALLER]))

    with explained(), gradients_enabled(), without_autocast(on), seeded(seed, 0):  # a Dataset may draw random numbers
        backbones = RunBackbones.of(entry.options if entry else None, options, on)
        source = as_classified(data)
        check_class_sizes(source, ipc, keep_small_classes)
        source, present = backbones.reading(source), source.labels.unique()
        channels, *sides = training_shape(source)
        shape = (len(present) * ipc, channels, *(backbones.largest().size or sides))
        check_memory(shape, f"a set of {shape[0]:,} images", _SMALLER)
        if path is not None and processes.rank == 0:  # the set, and a checkpoint with two moments of each pixel
            check_writable(path, room=4 * 4 * math.prod(shape))
        before_reading()
        real, hashes = decoded or ClassImages(source), hashed(source).hashes

    record: dict[str, Any] = {"provider": name, "ipc": ipc, "options": {**options, **backbones.recorded_options}}
    record["seed"] = seed
    identity = {"data": real.identity, "classes": real.classes, "plain": plain}
    identity |= backbones.identity(entry or factory, options)
    state = RunCheckpoint(path, record | identity, processes)
    state.check_same_run()
    report = progress or no_progress
    run = Run(seed=seed, device=on, progress=report, checkpoint=path, plain=plain, _state=state, _memory_advice=advice)
    filled = real if min(real.counts) >= ipc else real._filled_to(ipc)
    if look_alikes == "refuse" and processes.rank == 0 and entry and not is_coreset(entry):
        warn_of_small_classes(real, ipc)

    with state.saved_on_failure():
        with explained(), gradients_enabled(), without_autocast(on), seeded(seed, 1, device=on):
            made = factory(filled, ipc=ipc, run=run, **backbones.factory_options(options))
        _check_result(made, filled, name)
        if plain:
            require_plain(made, "this host")
        if filled is not real:
            made = _with_small_classes_whole(made, real, ipc, backbones)
        own = dict(made.provenance)
        if (class_rows := own.pop(CLASS_ROWS, None)) is not None:
            starts = torch.tensor([0, *real.counts]).cumsum(0)
            places = starts[made.labels] + torch.as_tensor(class_rows, device="cpu")
            record["selected"] = describe_selection(source, source.labels.argsort(stable=True)[places])
            record[SHOWS_REAL] = True
        elif look_alikes != "ignore" and own.get(SHOWS_REAL) is False:
            with explained(), without_autocast(torch.device("cpu")):
                record |= check_likeness(made, real, source, look_alikes, path)
        if entry:
            record["owner"] = f"{entry.owner} {entry.version}"
        if backbones.loaded:
            record["backbones"] = [each.record for each in backbones.loaded]
        record |= {
            "options": {**options, **own.get("options", {}), **backbones.recorded_options},
            "code": identity["code"],
            "data": source.origin | {"images": len(source), "sha256": real.sha256},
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
            mean=real.mean,
            std=real.std,
            provenance=json_safe(own | record | environment(on)),
            packed=made.packed,
            whitening=made.whitening,
            soft_labels=soft_labels,
        )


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


def _check_result(made: object, data: ClassImages, provider: str) -> None:
    if not isinstance(made, CondensedSet) or made.labels.max() >= len(data):
        raise ShiftplugError(f"{provider} did not return a CondensedSet of the data's classes")
    if (rows := made.provenance.get(CLASS_ROWS)) is not None:
        rows, counts = rows.tolist() if isinstance(rows, Tensor) else rows, [data.counts[each] for each in made.labels]
        is_listed = isinstance(rows, list | tuple) and len(rows) == len(made)
        if not (is_listed and all(isinstance(row, int) and 0 <= row < n for row, n in zip(rows, counts, strict=True))):
            raise ShiftplugError(f"{provider} must give, as {CLASS_ROWS}, each image's row among those of its class")


def code_identity(
    provider: Entry | Callable[..., Any], options: Mapping[str, Any], backbones: Sequence[Backbone] = ()
) -> str:
    """A hash of all the code that makes a set, and of the files that its options name."""
    files = {name: found for name, each in options.items() if (found := content_fingerprint(each)) != json_safe(each)}
    return key_digest([code_fingerprint(provider, *backbones, *filter(callable, options.values())), files])


@dataclass(frozen=True)
class RunBackbones:
    """The backbones of one run: what the provider is given, how its data is read, and what is recorded."""

    loaded: list[Backbone]
    managed: bool  # False if the provider's options are passed on unchanged, even one called `backbone`

    @classmethod
    def of(cls, declared: type | None, options: Mapping[str, Any], device: torch.device) -> Self:
        """`declared` is the provider's options class. A bare factory counts if it is given a `Backbone`."""
        given = options.get("backbone")
        listed = given if isinstance(given, list | tuple) else [given]
        if not (issubclass(declared, BackboneOptions) if declared else any(isinstance(b, Backbone) for b in listed)):
            return cls([], managed=False)
        keywords = {name.removeprefix("backbone_"): options.get(name) for name in _LOADING if name != "backbone"}
        return cls([each.on(device) for each in load_backbones(given, **keywords)], managed=True)

    def factory_options(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        if not self.managed:
            return options
        return {name: value for name, value in options.items() if name not in _LOADING} | {"backbone": self.loaded}

    @property
    def recorded_options(self) -> dict[str, Any]:
        """Names, since a module's own text runs to pages."""
        return {"backbone": ",".join(each.name for each in self.loaded) or None} if self.managed else {}

    def identity(self, provider: Entry | Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
        """What a set depends on, beside its data, its size, its seed and the text of its options."""
        own = {name: value for name, value in options.items() if not (self.managed and name in _LOADING)}
        described = [(each.record["sha256"], each.record["preprocessing"]) for each in self.loaded]
        return {"code": code_identity(provider, own, self.loaded)} | ({"backbones": described} if described else {})

    def reading(self, data: ImageSet) -> ImageSet:
        """`data` at its own size, if it has one and that is no larger than the backbone's; or else resized to that."""
        if (wanted := self.largest()).size is None:
            return data
        own = data.preprocessing.size or data.uniform_size()
        if own is not None and all(side <= most for side, most in zip(own, wanted.size, strict=True)):
            return data
        resized = data.with_preprocessing(replace(wanted, channels=data.preprocessing.channels))
        resized.origin = data.origin | {"size": list(wanted.size)}
        return resized

    def fit(self, images: Tensor, sides: Sequence[int]) -> Tensor:
        """Real `images` at the height and width of the provider's own."""
        if tuple(images.shape[2:]) == tuple(sides):
            return images
        for each in self.loaded:
            if each.preprocessing.size == tuple(sides):
                return each.fit(images)
        raise ShiftplugError(
            f"the provider made images of {sides[0]} x {sides[1]}, which is neither the data's size nor a backbone's, "
            "so the real images of a small class cannot join them"
        )

    def largest(self) -> Preprocessing:
        every = (each.preprocessing for each in self.loaded)
        return max(every, key=lambda each: math.prod(each.size or (0,)), default=Preprocessing())


def _with_small_classes_whole(made: CondensedSet, real: ClassImages, ipc: int, backbones: RunBackbones) -> CondensedSet:
    """The provider worked on repeats of each class that has fewer than `ipc` images. The set gets the real ones."""
    if made.packed:
        warnings.warn("a slot cannot hold a whole image, so this set is kept unpacked", stacklevel=1)
    small = [label for label, count in enumerate(real.counts) if count < ipc]

    def joined(own: Tensor, of_small_class: Callable[[int], Tensor]) -> Tensor:
        return torch.cat([of_small_class(at) if at in small else own[made.labels == at] for at in range(len(real))])

    images = joined(made.images, lambda label: backbones.fit(real.images(label), made.images.shape[2:]))
    labels = joined(made.labels, lambda label: torch.full([real.counts[label]], label))
    record = made.provenance | {"whole_classes": [real.classes[label] for label in small]}
    if (rows := record.get(CLASS_ROWS)) is not None:
        record[CLASS_ROWS] = joined(torch.as_tensor(rows, device="cpu"), lambda at: torch.arange(real.counts[at]))
    if (soft_labels := made.soft_labels) is not None:
        soft_labels = joined(soft_labels, lambda label: torch.eye(len(real))[label].expand(real.counts[label], -1))
    return CondensedSet(images, labels, provenance=record, whitening=made.whitening, soft_labels=soft_labels)
