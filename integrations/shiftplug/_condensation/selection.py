"""The record of which real images a provider selected."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._condensation.sets.originals_export import SELECTION_VERSION, file_sha256
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.provenance import Selection
from shiftplug._data.image_set import ImageSet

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
