"""The files that hold condensed sets, ours and other tools': tells their kinds apart, and reads and writes them."""

import io
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from shiftplug._condensation.sets.transforms import Whitening, denormalize, normalize
from shiftplug._condensation.settings import base_name, labels_path
from shiftplug._core.errors import ShiftplugError, WrongKindOfFile, check_version, describe_error, printable
from shiftplug._core.files import PathLike, file_digest, write_atomically
from shiftplug._core.limits import check_memory
from shiftplug._core.paths import without_paths
from shiftplug._core.provenance import MADE_FROM, SetRecord, TrainingHints
from shiftplug._core.records import json_safe
from shiftplug._core.tensor_files import read_tensors
from shiftplug._data.datasets import UnclippedImages
from shiftplug._data.readers.download import NAMED_SETS
from shiftplug._data.readers.npz import EXPORT_FORMAT, EXPORT_VERSION, NpzReader, is_npz, is_npz_export, read_npz_export
from shiftplug._models.checkpoints.files import file_format, load_torch_file

T = TypeVar("T", bound="SetContents")
ChannelValues = Sequence[float] | None
MeanAndStd = tuple[ChannelValues, ChannelValues]

FORMAT = "shiftplug.condensed-set"
# 2 has packed sets, and 3 a training of their own. A set is written in the oldest version that can hold it.
VERSION = 3
FIELDS = ("classes", "mean", "std", "provenance")  # saved as JSON, beside the tensors

_KINDS = (
    "give a .safetensors that condense wrote, an .npz or .pt that export wrote, the DC authors' res_*.pt, "
    "or an images_*.pt that has its labels_*.pt beside it"
)

# The results files of the condensation paper's authors, and of DC-BENCH: `res_DC_CIFAR10_ConvNet_1ipc.pt`.
#
# One holds `{"data": [[images, labels], ...], "accs_all_exps": {...}}`, with a set for each repeat. The images are
# normalised, and only the file's name says by what. Ours add the key "shiftplug", which does.
DC_FORMAT = "shiftplug.dc-export"
DC_VERSION = 2  # is for a set with a training of its own; others are written as version 1

_DATA = {torchvision_name.lower(): (name, mean, std) for name, (torchvision_name, mean, std) in NAMED_SETS.items()} | {
    "tinyimagenet": ("tiny-imagenet", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
}


class SetContents(UnclippedImages):
    """What the readers and writers of each format need to know of a `CondensedSet`."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    provenance: dict[str, Any]
    whitening: Whitening | None
    soft_labels: Tensor | None


def fields_of(small: SetContents) -> dict[str, Any]:
    """As they are saved. People share sets, so no path is absolute."""
    names = {key: value for key, value in small.provenance.items() if key == "whole_classes"}
    return {name: getattr(small, name) for name in FIELDS} | {"provenance": without_paths(small.provenance) | names}


def training_tensors(small: SetContents) -> dict[str, Tensor]:
    """The set's whitening and soft labels, under the names that every format saves them by."""
    tensors = {} if small.soft_labels is None else {"soft_labels": small.soft_labels}
    if small.whitening is not None:
        tensors |= {"whitening_colours": small.whitening.colours, "whitening_gains": small.whitening.gains}
    return tensors


def training_arguments(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """From `training_tensors`, among others, back to the arguments of a `CondensedSet`."""
    whitened = "whitening_colours" in tensors or "whitening_gains" in tensors
    whitening = Whitening(tensors["whitening_colours"], tensors["whitening_gains"]) if whitened else None
    return {"whitening": whitening, "soft_labels": tensors.get("soft_labels")}


def has_own_training(small: SetContents) -> bool:
    """Whether it asks for more than an augmentation. A reader that would overlook this must refuse the file."""
    return bool(training_tensors(small) or set(small.provenance.get("training", ())) - {"augment", "flip"})


def require_plain(small: SetContents, user: str) -> None:
    """`user` takes only the images and their hard labels."""
    needs = {"whitening": small.whitening, "soft labels": small.soft_labels}
    if lost := " and ".join(name for name, value in needs.items() if value is not None):
        raise ShiftplugError(
            f"{user} would train without this set's {lost}, and score lower; train with shiftplug.Training, or make "
            f"the set again with the provider's options for {lost} off (`shiftplug plugins` lists them)"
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
        if (kind := file_format(file)) is None:
            raise WrongKindOfFile("it is another kind of file" if file.stat().st_size else "it is empty")
        if kind != "safetensors":
            if not is_npz(file):
                return [build(**each) for each in _from_pytorch_file(file, given, usual)]
            with NpzReader(file) as archive:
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
    is_pair = isinstance(content := load_tensors(file), Tensor)
    sets, fields = (read_tensor_pair if is_pair else read_dc_file)(content, file)
    usual = (None, None) if is_pair else usual  # the codes that write pairs do not all use the DC authors' values
    if not (is_ours := "classes" in fields and not is_pair):  # two files of other tools may have one name
        fields["provenance"]["code"] = file_digest(file).hex()
    found = fields.get("mean"), fields.get("std")
    choices = [found] if is_ours else [given, found, usual]  # values that our export recorded come first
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
    name = f"{base_name(file)}{ending}"
    if format == "dc":  # as the authors' code would call the file
        source = str(small.provenance.get("data", {}).get("source", ""))
        path = Path(source).parent if Path(source).stem.lower() in ("train", "training") else Path(source)
        data = NAMED_SETS[source][0] if source in NAMED_SETS else re.sub(r"[\W_]+", "-", path.stem).strip("-")[:100]
        name = f"res_DC_{data or 'data'}_ConvNet_{int(small.labels.bincount().max())}ipc.pt"
    if (out := file.with_name(name)).expanduser().is_file():  # it may be the very data that the set was made from
        raise ShiftplugError(f"{out} exists; choose another name with --out, or give this one with --overwrite")
    return out


def write_dc_file(small: SetContents, path: Path) -> None:
    own = {"format": DC_FORMAT, "version": DC_VERSION if has_own_training(small) else 1} | fields_of(small)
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
    check_version(own["version"], DC_VERSION)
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
        raise ShiftplugError(f"{beside.name} must hold one tensor, with a class number or a soft label for each image")
    check_memory([images.numel() + labels.numel()], "its set", "use a smaller file")  # a view may outgrow its file
    fields: dict[str, Any] = {}
    if labels.ndim == 2 and labels.shape[1] > 1:
        rows, labels = labels.detach().float(), labels.float().argmax(1)
        if not rows.equal(torch.zeros_like(rows).scatter(1, labels[:, None], 1)):
            fields = {"soft_labels": _as_probabilities(rows, beside), "classes": list(map(str, range(rows.shape[1])))}
    # The file counts as an option, so that the sets of two steps of a run do not share a row as if they were seeds.
    record = SetRecord(provider="tensor file", options={"file": str(path)})
    return [(images.detach(), labels.detach())], fields | {"provenance": record}


def _as_probabilities(rows: Tensor, file: Path) -> Tensor:
    """Learned probabilities may drift a little, but only logits fall below -1. DATM saves logits."""
    if rows.min() >= 0 and (rows.sum(1) - 1).abs().max() < 0.01:  # they may have been rounded to half precision
        return rows / rows.sum(1, keepdim=True)
    if rows.min() < -1:
        return rows.softmax(1)
    raise ShiftplugError(
        f"{file.name} may hold logits, or probabilities that do not sum to 1; in their place, save labels.softmax(1) "
        "if they are logits, or else torch.nn.functional.normalize(labels.relu(), p=1)"
    )
