"""`load_domains`: a stream from a user's files, an official benchmark, or corruptions made anew."""

import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from shiftplug._adaptation.corruptions.official import BENCHMARK_FOLDERS, corruptions_in, load_official, read_layout
from shiftplug._adaptation.corruptions.regenerated import Regenerated
from shiftplug._adaptation.corruptions.severities import CORRUPTIONS, SEVERITIES
from shiftplug._core.errors import ShiftplugError, short_list, whole_number
from shiftplug._core.files import PathLike
from shiftplug._data.arrays import ArraySet
from shiftplug._data.datasets import Data, as_image_set
from shiftplug._data.disk_array import DiskArray
from shiftplug._data.image_set import ImageSet
from shiftplug._data.load import stream_parts
from shiftplug._data.readers.npy import TemporaryNpySet

Names = str | Sequence[str]


def load_domains(
    data: PathLike | Data,
    *,
    root: PathLike | None = None,
    corrupt: Names | None = None,
    corruptions: Names | None = None,
    severity: int | None = None,
    seed: int = 0,
) -> dict[str, ImageSet]:
    """Open a stream of domains. A domain is a set of images that were taken, or corrupted, in one way.

    Args:
        data: "cifar10-c", "cifar100-c" or "imagenet-c"; a folder with a set for each domain, played in natural order of
            their names; or one set, as `load_data` or `provide` takes it. Of two splits, the test split is used.
        root: Where named data sets are kept.
        corrupt: Corruptions to regenerate from the one clean set: their names, or "all".
        corruptions: The domains to keep, in playing order.
        severity: Of the corruptions, from 1 to 5. Left out, 5.
        seed: Of the regenerated corruptions.

    Returns:
        A dict from each domain's name to a Dataset of float (C, H, W) images on the [0, 1] scale, and labels.

    Example:
        >>> domains = shiftplug.load_domains("photos/", corrupt="fog,contrast", severity=3)
        >>> list(domains), domains["fog"][0][0].shape
        (['fog', 'contrast'], torch.Size([3, 8, 8]))
    """
    level = SEVERITIES if severity is None else whole_number("severity", severity)
    if level > SEVERITIES:
        raise ShiftplugError(f"severity must be from 1 to {SEVERITIES}, not {severity}")
    is_path = isinstance(data, str | os.PathLike)
    named = isinstance(data, str) and data in BENCHMARK_FOLDERS
    found = corruptions_in(Path(data).expanduser()) if isinstance(data, str | os.PathLike) and not named else []
    if named or found:
        if corrupt is not None:
            raise ShiftplugError(f"{data} is already corrupted; choose among its domains with corruptions, not corrupt")
        if named:
            return load_official(str(data), root, _chosen(corruptions, CORRUPTIONS), level)
        return read_layout(Path(str(data)).expanduser(), _chosen(corruptions, found), level)

    parts: dict[str, Callable[[], ImageSet]]
    parts = (
        stream_parts(data, root, BENCHMARK_FOLDERS)
        if isinstance(data, str | os.PathLike)
        else {"data": lambda: as_image_set(data)}
    )
    if corrupt is not None:
        names = _chosen(corruptions, _chosen(corrupt, CORRUPTIONS))
        if len(parts) > 1:
            raise ShiftplugError(f"corrupt takes one clean set, and {data} has several: {short_list(parts)}")
        clean = Regenerated(next(iter(parts.values()))(), whole_number("seed", seed, least=0))
        return {name: clean.with_corruption(name, level) for name in names}

    if severity is not None:
        what = data if is_path else "the data"
        raise ShiftplugError(f"{what} has no severities; corrupt regenerates them from clean images")
    names = _chosen(corruptions, parts)
    return {name: _out_of_memory(parts[name]()) if len(names) > 1 else parts[name]() for name in names}


def _out_of_memory(data: ImageSet) -> ImageSet:
    return TemporaryNpySet(data) if isinstance(data, ArraySet) and not isinstance(data.stored, DiskArray) else data


def _chosen(names: Names | None, known: Collection[str]) -> list[str]:
    if names is None or names == "all":
        return list(known)
    listed = [name.strip() for name in names.split(",") if name.strip()] if isinstance(names, str) else list(names)
    if not listed or (unknown := next((name for name in listed if name not in known), None)) is not None:
        problem = f"there is no corruption or domain {unknown!r}" if listed else "no corruption is chosen"
        raise ShiftplugError(f"{problem}; choose all, or among {short_list(known, 15)}")
    return list(dict.fromkeys(listed))
