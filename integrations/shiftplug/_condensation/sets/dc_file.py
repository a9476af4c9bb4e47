"""The files of other tools: the results of the condensation paper's authors, and pairs of tensors."""

import io
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shiftplug._condensation.moments import normalize
from shiftplug._condensation.sets.contents import (
    FIELDS,
    SetContents,
    fields_of,
    has_own_training,
    training_arguments,
)
from shiftplug._condensation.sets.paths import labels_path
from shiftplug._core.errors import ShiftplugError, WrongKindOfFile, check_version
from shiftplug._core.files import write_atomically
from shiftplug._core.limits import check_memory
from shiftplug._core.provenance import SetRecord, TrainingHints
from shiftplug._core.records import json_safe
from shiftplug._data.readers.named import NAMED_SETS
from shiftplug._models.checkpoints.files import load_torch_file

# The results files of the condensation paper's authors, and of DC-BENCH: `res_DC_CIFAR10_ConvNet_1ipc.pt`.
#
# One holds `{"data": [[images, labels], ...], "accs_all_exps": {...}}`, with a set for each repeat. The images are
# normalised, and only the file's name says by what. Ours add the key "shiftplug", which does.


FORMAT = "shiftplug.dc-export"
VERSION = 2  # is for a set with a training of its own; others are written as version 1

_DATA = {torchvision_name.lower(): (name, mean, std) for name, (torchvision_name, mean, std) in NAMED_SETS.items()} | {
    "tinyimagenet": ("tiny-imagenet", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
}


def usual_name(small: SetContents) -> str:
    """As the authors' code would call the file."""
    source = str(small.provenance.get("data", {}).get("source", ""))
    path = Path(source).parent if Path(source).stem.lower() in ("train", "training") else Path(source)
    data = NAMED_SETS[source][0] if source in NAMED_SETS else re.sub(r"[\W_]+", "-", path.stem).strip("-")[:100]
    return f"res_DC_{data or 'data'}_ConvNet_{int(small.labels.bincount().max())}ipc.pt"


def write_dc_file(small: SetContents, path: Path) -> None:
    own = {"format": FORMAT, "version": VERSION if has_own_training(small) else 1} | fields_of(small)
    content = {
        "data": [[normalize(small.images, small.mean, small.std), small.labels.clone()]],
        "accs_all_exps": {},
        "shiftplug": json.dumps(json_safe(own)),
    }
    torch.save(content, buffer := io.BytesIO())
    write_atomically(path, buffer.getvalue())


def load_tensors(path: Path) -> Any:
    """What a PyTorch file holds, without running any code of it."""
    with path.open("rb") as file:
        try:
            return load_torch_file(file)
        except ShiftplugError as error:
            raise WrongKindOfFile(f"it {str(error).partition(';')[0]}") from error


def read_dc_file(content: Any, path: Path) -> tuple[list[tuple[Tensor, Tensor]], dict[str, Any]]:
    """Each set's normalised images and its labels; and the fields of a `CondensedSet` that the file gives."""
    sets = content.get("data") if isinstance(content, Mapping) else None
    if not (isinstance(sets, list | tuple) and sets and all(map(_is_set, sets))):
        raise WrongKindOfFile('it is a PyTorch file without {"data": [[images, labels], ...]} of float NCHW images')
    # A tensor may be a view that is far larger than its file.
    check_memory([sum(each.numel() for pair in sets for each in pair)], "its sets", "use a smaller file")
    if "shiftplug" not in content:
        return list(sets), _from_name(path)
    own = json.loads(content["shiftplug"])
    check_version(own["version"], VERSION)
    return list(sets), {key: own[key] for key in FIELDS} | training_arguments(content)


def _is_set(pair: Any) -> bool:
    tensors = isinstance(pair, list | tuple) and len(pair) == 2 and all(isinstance(each, Tensor) for each in pair)
    return tensors and pair[0].is_floating_point() and pair[0].ndim == 4


def _from_name(path: Path) -> dict[str, Any]:
    words = re.split(r"[\W_]+", path.stem.lower())
    training = TrainingHints(augment="dsa") if "dsa" in words else TrainingHints()
    record = SetRecord(provider="DSA file" if "dsa" in words else "DC file", training=training)
    joined = re.sub(r"(fashion|tiny|cifar)_", r"\1", "_".join(words)).split("_")  # CIFAR-10 is CIFAR10
    named = {_DATA[word] for word in joined if word in _DATA}
    moments = {}
    if len(named) == 1:
        ((name, mean, std),) = named
        training["flip"] = name not in ("mnist", "svhn")  # the classes have no names here to tell digits by
        record["data"], moments = {"source": name}, {"mean": mean, "std": std}
    record["options"] = {"file": str(path), **training}
    return {"provenance": record, **moments}


# A set saved as two tensors, `images_best.pt` and `labels_best.pt`, as the trajectory-matching (MTT) code does.


def read_tensor_pair(images: Tensor, path: Path) -> tuple[list[tuple[Tensor, Tensor]], dict[str, Any]]:
    """As `read_dc_file`, for the `images` that `path` holds."""
    if not (images.is_floating_point() and images.ndim == 4):
        raise WrongKindOfFile(f"it holds one {images.dtype} tensor of shape {tuple(images.shape)}, not float NCHW")
    unwhitened = path.with_name(path.name.replace("images", "images_zca", 1))
    if "images_zca" in path.name or (unwhitened != path and unwhitened.is_file()):
        raise ShiftplugError(
            "it was learned under ZCA whitening, as its images_zca file shows. Test images would need the same "
            "whitening, which is not saved with it; give a set that was made without --zca"
        )
    if (beside := labels_path(path)) is None:
        raise ShiftplugError("it holds images alone; call it images_NAME.pt, and save its labels as labels_NAME.pt")
    if not beside.is_file():
        raise ShiftplugError(f"it holds images alone; put their labels beside it, as {beside.name}")
    try:
        labels = load_tensors(beside)
    except ShiftplugError as error:
        raise ShiftplugError(f"its labels are in {beside.name}, and {error}") from error
    if not isinstance(labels, Tensor):
        raise ShiftplugError(f"{beside.name} must hold one tensor, with a class number for each image")
    check_memory([images.numel() + labels.numel()], "its set", "use a smaller file")  # a view may outgrow its file
    if labels.ndim == 2 and labels.shape[1] > 1:
        if not (((labels == 0) | (labels == 1)).all() and (labels.sum(1) == 1).all()):
            raise ShiftplugError(
                f"{beside.name} holds soft labels, and a set has one class for each image; to go on without them, "
                "save labels.argmax(1) in their place"
            )
        labels = labels.byte().argmax(1)
    # The file counts as an option, so that the sets of two steps of a run do not share a row as if they were seeds.
    record = SetRecord(provider="tensor file", options={"file": str(path)})
    return [(images.detach(), labels.detach())], {"provenance": record}
