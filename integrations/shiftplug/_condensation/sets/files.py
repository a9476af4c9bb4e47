"""The files that hold condensed sets: tells their kinds apart, and reads and writes ours."""

import io
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from shiftplug._condensation.moments import denormalize
from shiftplug._condensation.sets.contents import FIELDS, SetContents, fields_of, has_own_training, training_arguments
from shiftplug._condensation.sets.dc_file import load_tensors, read_dc_file, read_tensor_pair, usual_name
from shiftplug._condensation.sets.paths import base_name
from shiftplug._core.errors import ShiftplugError, WrongKindOfFile, describe_error, printable
from shiftplug._core.files import PathLike, file_digest, write_atomically
from shiftplug._core.provenance import MADE_FROM
from shiftplug._core.tensor_files import read_tensors
from shiftplug._data.readers.npz import EXPORT_FORMAT, EXPORT_VERSION, is_npz, is_npz_export, open_npz, read_npz_export

T = TypeVar("T", bound=SetContents)
ChannelValues = Sequence[float] | None
MeanAndStd = tuple[ChannelValues, ChannelValues]

FORMAT = "shiftplug.condensed-set"
# 2 has packed sets, and 3 a training of their own. A set is written in the oldest version that can hold it.
VERSION = 3

_KINDS = (
    "give a .safetensors that condense wrote, an .npz or .pt that export wrote, the DC authors' res_*.pt, "
    "or an images_*.pt that has its labels_*.pt beside it"
)


def read_sets(
    build: Callable[..., T], path: PathLike, mean: ChannelValues, std: ChannelValues, usual: MeanAndStd = (None, None)
) -> list[T]:
    """Every set in the file. `mean` and `std` are for a file that does not record them, and `usual` a last resort."""
    if (mean is None) != (std is None):
        raise ShiftplugError("give both mean and std, or neither")
    try:
        sets = _read_any(build, path, (mean, std), usual)
    except ShiftplugError as error:
        if isinstance(error.__cause__, WrongKindOfFile):
            raise ShiftplugError(f"{error}; {_KINDS}") from error
        raise
    for small in sets:
        if predates_image_hashes(small.provenance):
            small.provenance = _declarations(small.provenance.get("options", {})) | small.provenance
    return sets


def predates_image_hashes(record: Mapping[str, Any]) -> bool:
    """Whether a set is from version 0.1 or 0.2, which kept one hash of all its data."""
    return isinstance(data := record.get("data"), dict) and "sha256" in data and MADE_FROM not in record


def _declarations(options: Mapping[str, Any]) -> dict[str, Any]:
    """A provider of version 0.1 could not declare these, and that version knew its options by name."""
    training: dict[str, Any] = {"augment": "dsa"} if options.get("augment") == "dsa" else {}
    if "flip" in options:
        training["flip"] = bool(options["flip"])
    speed_options = ["chunk", "compile", "batched", "cuda_graphs"] if "chunk" in options else []
    return {key: value for key, value in {"training": training, "speed_options": speed_options}.items() if value}


def _read_any(build: Callable[..., T], path: PathLike, given: MeanAndStd, usual: MeanAndStd) -> list[T]:
    file = Path(path).expanduser()
    try:
        if file.is_dir():
            raise WrongKindOfFile("it is a folder")
        with file.open("rb") as opened:
            head = opened.read(9)
        if head[7:] != b"\0{":  # the end of safetensors' length, and the start of its header
            if not head.startswith((b"PK", b"\x80")):
                raise WrongKindOfFile("it is another kind of file" if head else "it is empty")
            if not is_npz(file):
                return [build(**each) for each in _from_pytorch_file(file, given, usual)]
            with open_npz(file) as archive:
                if not is_npz_export(archive):
                    raise WrongKindOfFile("it is an .npz that export did not write; load_data reads those")
                names = [name for name in archive if name.startswith(("whitening_", "soft_labels"))]
                more = training_arguments({name: torch.from_numpy(archive[name]) for name in names})
                return [build(**read_npz_export(archive), **more)]
    except Exception as error:  # NumPy, zipfile and zlib each have their own
        raise ShiftplugError(f"cannot read {path} as a condensed set: {describe_error(error)}") from error
    with read_tensors(path, FORMAT, VERSION, FIELDS) as (tensors, fields):
        packed, more = "slots" in tensors, training_arguments(tensors)
        return [build(tensors["slots" if packed else "images"], tensors["labels"], **fields, packed=packed, **more)]


def _from_pytorch_file(file: Path, given: MeanAndStd, usual: MeanAndStd) -> list[dict[str, Any]]:
    if isinstance(content := load_tensors(file), torch.Tensor):
        sets, fields = read_tensor_pair(content, file)
        usual = None, None  # the codes that write these do not all use the DC authors' values
    else:
        sets, fields = read_dc_file(content, file)
    if "classes" not in fields:  # two files of other tools may have one name
        fields["provenance"]["code"] = file_digest(file).hex()
    found = fields.get("mean"), fields.get("std")
    choices = [found] if "classes" in fields else [given, found, usual]  # values that our export recorded come first
    mean, std = next((pair for pair in choices if pair[0] is not None), found)
    if mean is None or std is None:
        raise ShiftplugError("its images are normalised, and its name does not tell the data set; give mean and std")
    if {images.shape[1] for images, _ in sets} != {len(mean), len(std)} or len(mean) != len(std):
        raise ShiftplugError(f"its images have {sets[0][0].shape[1]} channels; give a mean and a std for each")
    return [
        fields | {"images": denormalize(images.float(), mean, std), "labels": labels, "mean": mean, "std": std}
        for images, labels in sets
    ]


def write_npz_export(small: SetContents, path: Path) -> None:
    arrays: dict[str, Any] = fields_of(small)
    arrays["provenance"] = json.dumps(arrays["provenance"])
    # NumPy would drop a NUL from the end of a name.
    arrays["classes"] = [printable(name) if name.endswith("\0") else name for name in small.classes]
    arrays |= {"format": EXPORT_FORMAT, "version": EXPORT_VERSION if has_own_training(small) else 1}
    np.savez(buffer := io.BytesIO(), images=small.images.numpy(), labels=small.labels.numpy(), **arrays)
    write_atomically(path, buffer.getvalue())


def export_path(small: SetContents, file: Path, format: str) -> Path:
    """Where the set of `file` is exported to, if the user names no place."""
    ending = {"npz": ".npz", "originals": "-originals"}.get(format, "-images")
    name = usual_name(small) if format == "dc" else f"{base_name(file)}{ending}"
    if (out := file.with_name(name)).expanduser().is_file():  # it may be the very data that the set was made from
        raise ShiftplugError(f"{out} exists; choose another name with --out, or give this one with --overwrite")
    return out
