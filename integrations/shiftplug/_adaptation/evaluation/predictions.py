"""Every prediction of a run, in a NumPy file, for measures of the user's own."""

import io
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shiftplug._adaptation.evaluation.stream import Stream
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import PathLike, check_writable, write_atomically
from shiftplug._core.limits import check_memory
from shiftplug._reports.results import Report

FORMAT = "shiftplug.logits"
VERSION = 1


def check_predictions(stream: Stream, path: PathLike) -> None:
    """Refuse before the run what could not be saved after it."""
    if stream.scorings:
        raise ShiftplugError("only a classifier's predictions are saved here; shiftplug predict saves masks and boxes")
    check_memory((stream.images, stream.classes), f"the logits of {stream.images:,} images", "give a limit")
    check_writable(path, 4 * stream.images * stream.classes)


def saved_provenance(path: Path) -> dict[str, Any]:
    """Of the run whose predictions `path` holds; empty if it holds anything else."""
    with suppress(Exception), np.load(path.expanduser()) as saved:  # NumPy has several, by what is wrong with a file
        return dict(json.loads(str(saved["provenance"])))
    return {}


def has_predictions(report: Report, folder: Path) -> bool:
    """Whether the run saved its predictions, and they are still in `folder`."""
    name = report.provenance.get("predictions", "")
    return saved_provenance(folder / name) | {"predictions": name} == report.provenance


def save_predictions(path: PathLike, stream: Stream, logits: Tensor, provenance: dict[str, Any]) -> None:
    """`logits` has a row for each image, in playing order."""
    names = [domain.name for domain in stream.domains]
    columns: dict[str, list[Tensor]] = {"labels": [], "domain": [], "row": [], "round": [], "batch": []}
    batches = 0
    for segment in stream.segments:
        columns["labels"].append(segment.labels())
        columns["domain"].append(torch.tensor([names.index(each.name) for each in segment.domains])[segment.owners])
        columns["row"].append(segment.rows)
        columns["round"].append(torch.full_like(segment.rows, segment.round))
        columns["batch"].append(batches + torch.arange(len(segment.rows)) // stream.batch_size)
        batches = int(columns["batch"][-1][-1]) + 1
    arrays: dict[str, Any] = {name: torch.cat(parts).numpy() for name, parts in columns.items()}
    arrays |= {"logits": logits.numpy(), "predictions": logits.argmax(dim=1).numpy(), "domains": names}
    np.savez(content := io.BytesIO(), format=FORMAT, version=VERSION, provenance=json.dumps(provenance), **arrays)
    write_atomically(path, content.getvalue())
