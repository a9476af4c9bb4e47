"""`load_model`: from a spec to a model."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn

from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import PathLike
from shiftplug._core.provenance import ModelSource
from shiftplug._core.random_state import seeded
from shiftplug._core.runtime import gradients_enabled
from shiftplug._data.class_lists import ClassList, read_class_list
from shiftplug._data.preprocessing import Numbers, Preprocessing, Size, as_size, per_channel
from shiftplug._models.batches import takes_unit_scale
from shiftplug._models.checkpoints.fitting import Checkpoint
from shiftplug._models.class_names import ClassNames, data_set_names, listed_names
from shiftplug._models.classifier import Classifier
from shiftplug._models.deployed.files import check_model_file, load_file, names_a_file
from shiftplug._models.deployed.network import DeployedNetwork
from shiftplug._models.features import features_and_logits
from shiftplug._models.hugging_face.load import build_hugging_face
from shiftplug._models.normalisation import check_normalisation, described_input
from shiftplug._models.robustbench import build_robustbench
from shiftplug._models.tasks.choice import CLASSIFICATION, DETECTION, SEGMENTATION, task_named, task_of_answer
from shiftplug._models.tasks.task import Task
from shiftplug._models.timm import build_timm
from shiftplug._models.torchvision import build_torchvision
from shiftplug._models.user import build_user

_LIBRARIES = ("hf:", "robustbench:", "timm:", "torchvision:")
USUAL_SIZES = ((32, 32), (28, 28), (224, 224))


@dataclass(frozen=True)
class BuiltModel:
    network: nn.Module
    preprocessing: Preprocessing
    source: ModelSource
    names: ClassNames
    is_file: bool
    task: str | None = None  # of a segmenter or a detector that its library knows as one


def load_model(
    spec: PathLike,
    *,
    checkpoint: PathLike | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    size: Size | None = None,
    root: PathLike | None = None,
    classes: ClassList | None = None,
    weights: str | None = None,
    task: str | None = None,
) -> Classifier:
    """Load a model, with its preprocessing. A library's model brings its own `mean`, `std` and `size`.

    Args:
        spec: "robustbench:DATASET/NAME", "timm:NAME", "torchvision:NAME", "hf:NAME", "file.py:factory",
            "module:factory", or the path of an ONNX, `.pt2` or TorchScript file. The last two can run code as they
            load, so give only files that you trust.
        checkpoint: A file of weights, in place of the library's. No code in it is run.
        mean: What the model subtracts from its input: one number, or one for each channel.
        std: What it then divides by. Without either, a model is refused if its first BatchNorm layer shows that it
            needs them; otherwise its `assumed` says what it gets.
        size: One side, or height and width, that evaluation resizes images to. A segmenter's or a detector's
            frames are squashed to it, and never cropped.
        root: Where RobustBench's weights are kept.
        classes: A name for each output, in place of the library's: a list, or a text, JSON or CSV file.
        weights: Which set to take from a checkpoint that has several: "raw", "ema", or a set's name. Left out, averaged
            weights come first.
        task: "classification", "segmentation" or "detection". Left out, it is recognised from the output.

    Returns:
        A module in eval mode, from float images (N, C, H, W) on the [0, 1] scale to logits (N, classes), to a map of
        them (N, classes, h, w), or to a dict of `boxes`, `scores` and `labels` for each image.
        Its `preprocessing` has the values in force, and `preprocess(frame)` reads one image by them.
        `classes` has the name of each output and `class_ids` its wnid; each is None where it is not known.
        `opaque` is true if it offers only forward passes, as an ONNX file does.

    Example:
        >>> model = shiftplug.load_model("nets.py:build", checkpoint="best.pt", mean=0.5, std=0.25)
        >>> model(images).shape, model.preprocessing.std
        (torch.Size([12, 3]), (0.25,))
    """
    if isinstance(classes, Iterator):  # it is read twice
        classes = list(classes)
    if classes is not None:
        read_class_list(classes, by_id=True)  # so that a fault is found before any download
    stated, stated_task = stated_preprocessing(mean, std, size), None if task is None else task_named(task)
    with gradients_enabled(), seeded(0):  # so that a model without a checkpoint is at least the same each time
        built = build_model(os.fspath(spec), checkpoint, stated, root=root, weights=weights, task=task)
        known = _task(os.fspath(spec), built, stated_task, has_classes=classes is not None)
        given = None if classes is None else listed_names(classes, given=True, by_id=known == DETECTION)
        model = Classifier(built.network, built.preprocessing, built.source, given or built.names).eval()
        model.task = known
        if model.task in (SEGMENTATION, DETECTION):
            model.preprocessing = model.preprocessing.uncropped()
        if isinstance(built.network, DeployedNetwork) and not given:
            _check_names_in_file(model, built.network)
        if given and (outputs := _count_outputs(model)):
            model.check_classes(outputs)
        if _assumes_normalisation(built, stated):
            check_normalisation(model.network, model.preprocessing, os.fspath(spec), "--mean and --std")
            model.assumed = f"No --mean or --std was given, so the model gets {described_input(model.preprocessing)}"
        model.checks_next_batch = True
        return model


def _assumes_normalisation(built: BuiltModel, stated: Mapping[str, Any]) -> bool:
    """Whether neither the user nor the source of the weights has said what the network was trained on."""
    spec, own = built.source["spec"], built.preprocessing
    if "mean" in stated or "std" in stated or spec.startswith("robustbench:"):
        return False
    if spec.startswith(_LIBRARIES):
        return built.source.get("checkpoint") is not None
    return (own.mean, own.std) == ((0,), (1,)) and not takes_unit_scale(built.network)


def stated_preprocessing(mean: Numbers | None, std: Numbers | None, size: Size | None) -> dict[str, Any]:
    """The fields of a `Preprocessing` that the user gave, checked."""
    stated = {name: per_channel(name, value) for name, value in (("mean", mean), ("std", std)) if value is not None}
    return stated if size is None else {**stated, "size": as_size(size)}


def build_model(
    spec: str,
    checkpoint: PathLike | None,
    stated: Mapping[str, Any],
    *,
    root: PathLike | None = None,
    weights: str | None = None,
    needs_head: bool = True,
    task: str | None = None,
) -> BuiltModel:
    """The network that `spec` names, with its weights. Its preprocessing has `stated` over its own."""
    place, _, name = spec.partition(":") if spec.startswith(_LIBRARIES) else spec.rpartition(":")
    is_file = not spec.startswith(_LIBRARIES) and not place.endswith(".py") and names_a_file(spec)
    if not (is_file or (place and name)):
        _refuse_part_of_spec(spec, name)
    if is_file and checkpoint is not None:
        check_model_file(spec)
        raise ShiftplugError(f"a model given as a file, {spec}, holds its own weights; leave out the checkpoint")
    if weights is not None and checkpoint is None:
        raise ShiftplugError("weights chooses among the sets of weights in a checkpoint; give the checkpoint too")
    file = None if checkpoint is None else Checkpoint(checkpoint, weights)

    network: nn.Module
    known = None
    if is_file:
        network, own, names = load_file(spec, dense=task == SEGMENTATION.name)
    elif place == "robustbench":
        if "mean" in stated or "std" in stated:
            raise ShiftplugError("a robustbench: model normalises its own input; leave out mean and std")
        network, own = build_robustbench(name, file, root)
        names = data_set_names(name.partition("/")[0])
    else:
        network, own, names, known = _build(place, name, file, needs_head, task, stated.get("size"))
    preprocessing = replace(own, **stated)
    if isinstance(network, DeployedNetwork):
        _check_against_file(network, preprocessing, stated)
    source = ModelSource(spec=spec, checkpoint=None if checkpoint is None else str(checkpoint))
    if file is not None and file.chosen is not None:
        source["weights"] = file.chosen
    return BuiltModel(network, preprocessing, source, names, is_file, known)


def _task(spec: str, built: BuiltModel, stated: Task | None, *, has_classes: bool) -> Task | None:
    """The user's own model is tried if its task matters now: for whether frames are cropped, or classes are ids."""
    if built.task is not None and stated not in (None, task_named(built.task)):
        raise ShiftplugError(f"{spec} is a model for {built.task}; leave out the task, or choose another model")
    if built.task is not None or stated is not None:
        return stated or task_named(built.task)
    size = built.preprocessing.size
    if spec.startswith(_LIBRARIES) or not (size or has_classes):
        return None
    model = Classifier(built.network, built.preprocessing).eval()
    for sides in [size] if size else USUAL_SIZES:
        with suppress(Exception), torch.no_grad():  # the first real batch reports any fault
            found = task_of_answer(model(model.blank_images((model.preprocessing.channels or 3, *sides))))
            return None if found == CLASSIFICATION else found
    return None


def _check_names_in_file(model: Classifier, network: DeployedNetwork) -> None:
    fault = network.faults.get("classes")
    if model.classes and (outputs := _count_outputs(model)) and max(outputs, 2) != len(model.classes):
        fault = f"it has {len(model.classes)} names for {outputs} outputs"
    if fault:
        raise ShiftplugError(f"the model's metadata on classes is faulty ({fault}); name its outputs with --classes")


@torch.no_grad()
def _count_outputs(named: Classifier) -> int | None:
    """None if only real images can tell, as when the number depends on their size; and for a detector."""
    if named.task == DETECTION:
        return None
    model = Classifier(named.network, named.preprocessing)
    model.task = named.task
    size, channels = model.preprocessing.size, model.preprocessing.channels
    for sides in [size] if size else USUAL_SIZES:
        with suppress(Exception):  # a model may fail in any way on a size that it was not made for
            features, logits = features_and_logits(model, model.mean.new_zeros(2, channels or 3, *sides))
            return logits.shape[1] if size or features is not None or logits.ndim == 4 else None
    return None


def _build(
    place: str, name: str, file: Checkpoint | None, needs_head: bool, task: str | None, size: tuple[int, int] | None
) -> tuple[nn.Module, Preprocessing, ClassNames, str | None]:
    weights, known = None if file is None else file.weights, None
    if place == "timm":
        network, own, names = build_timm(name, weights, needs_head)
    elif place == "torchvision":
        network, own, names, known = build_torchvision(name, weights, needs_head=needs_head, size=size)
    elif place == "hf":
        network, own, names, known = build_hugging_face(
            name, weights, needs_head=needs_head, task=task, has_size=size is not None
        )
    else:
        network, own, names = build_user(place, name), Preprocessing(), ClassNames()
    if file is not None:
        file.load_into(network)
    return network, own, names, known


def _refuse_part_of_spec(spec: str, name: str) -> NoReturn:
    if any(os.access(Path(spec, file), os.F_OK) for file in ("config.json", "adapter_config.json")):
        raise ShiftplugError(f"model {spec!r} is not a whole spec; for a Hugging Face folder, write hf:{spec}")
    name = name or "NAME"
    libraries = f"robustbench:DATASET/{name}, timm:{name}, torchvision:{name}, hf:{name}"
    examples = f"{spec}:FACTORY" if spec.endswith(".py") else f"{libraries}, FILE.onnx, FILE.py:FACTORY"
    raise ShiftplugError(f"model {spec!r} is not a whole spec; write {examples} or package.module:FACTORY")


def _check_against_file(network: DeployedNetwork, preprocessing: Preprocessing, stated: Mapping[str, Any]) -> None:
    for key, flags in (("std", "--mean and --std"), ("size", "--size")):
        if key in network.faults and key not in stated:
            raise ShiftplugError(f"the model's metadata on its input is faulty ({network.faults[key]}); give {flags}")
    if preprocessing.size is not None:
        network.takes.check_sides(preprocessing.size)
    if ("mean" in stated or "std" in stated) and network.takes.dtype == torch.uint8:
        raise ShiftplugError("the model takes bytes, and normalises them itself; leave out mean and std")
