"""The results files of the condensation paper's authors, and of DC-BENCH: `res_DC_CIFAR10_ConvNet_1ipc.pt`.

One holds `{"data": [[images, labels], ...], "accs_all_exps": {...}}`, with a set for each repeat. The images are
normalised, and only the file's name says by what. Ours add the key "shiftplug", which does.
"""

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
from shiftplug._core.errors import ShiftplugError, WrongKindOfFile, check_version
from shiftplug._core.files import write_atomically
from shiftplug._core.limits import check_memory
from shiftplug._core.provenance import SetRecord, TrainingHints
from shiftplug._core.records import json_safe
from shiftplug._data.readers.named import NAMED_SETS
from shiftplug._models.checkpoints.unpickling import load_torch_file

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
