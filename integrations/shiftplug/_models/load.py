"""`load_model`: from a spec to a classifier."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import PathLike
from shiftplug._core.provenance import ModelSource
from shiftplug._core.random_state import seeded
from shiftplug._core.runtime import gradients_enabled
from shiftplug._data.class_lists import ClassList
from shiftplug._data.preprocessing import Preprocessing, Size, as_size
from shiftplug._models.checkpoints.fitting import Checkpoint
from shiftplug._models.class_names import ClassNames, data_set_names, listed_names
from shiftplug._models.classifier import Classifier
from shiftplug._models.deployed.onnx_file import load_onnx
from shiftplug._models.features import features_and_logits
from shiftplug._models.robustbench import build_robustbench
from shiftplug._models.timm import build_timm
from shiftplug._models.torchvision import build_torchvision
from shiftplug._models.user import build_user

Numbers = float | Sequence[float]

_LIBRARIES = ("robustbench:", "timm:", "torchvision:")
_USUAL_SIZES = ((32, 32), (28, 28), (224, 224))


def load_model(
    spec: str,
    *,
    checkpoint: PathLike | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    size: Size | None = None,
    root: PathLike | None = None,
    classes: ClassList | None = None,
    weights: str | None = None,
) -> Classifier:
    """Load a classifier, with its preprocessing. A library's model brings its own `mean`, `std` and `size`.

    Args:
        spec: "robustbench:DATASET/NAME", "timm:NAME", "torchvision:NAME", "file.py:factory" or "module:factory".
        checkpoint: A file of weights, in place of the library's. No code in it is run.
        mean: What the model subtracts from its input: one number, or one for each channel.
        std: What it then divides by.
        size: One side, or height and width, that evaluation resizes images to.
        root: Where RobustBench's weights are kept.
        classes: A name for each output, in place of the library's: a list, or a text, JSON or CSV file.
        weights: Which set to take from a checkpoint that has several: "raw", "ema", or a set's name.

    Returns:
        A module in eval mode, from float images (N, C, H, W) on the [0, 1] scale to logits (N, classes).
        Its `preprocessing` has the values in force, and `preprocess(frame)` reads one image by them.
        `classes` has the name of each output and `class_ids` its wnid; each is None where it is not known.

    Example:
        >>> model = shiftplug.load_model("nets.py:build", checkpoint="best.pt", mean=0.5, std=0.25)
        >>> model(images).shape, model.preprocessing.std
        (torch.Size([12, 3]), (0.25,))
    """
    place, _, name = spec.partition(":") if spec.startswith(_LIBRARIES) else spec.rpartition(":")
    is_file = spec.lower().endswith(".onnx")
    if not (is_file or (place and name)):
        libraries = f"robustbench:DATASET/{name or 'NAME'}, timm:{name or 'NAME'}, torchvision:{name or 'NAME'}"
        examples = f"{spec}:FACTORY" if spec.endswith(".py") else f"{libraries}, FILE.py:FACTORY"
        raise ShiftplugError(f"model {spec!r} is not a whole spec; write {examples} or package.module:FACTORY")
    means, stds, sides = _per_channel("mean", mean), _per_channel("std", std), as_size(size)
    if stds is not None and min(stds) <= 0:
        raise ShiftplugError(f"std must be above 0, not {min(stds):g}")
    given = None if classes is None else listed_names(classes, given=True)
    if weights is not None and checkpoint is None:
        raise ShiftplugError("weights chooses among the sets of weights in a checkpoint; give the checkpoint too")
    file = None if checkpoint is None else Checkpoint(checkpoint, weights)

    with gradients_enabled(), seeded(0):  # so that a model without a checkpoint is at least the same each time
        if is_file:
            network, own, names = load_onnx(Path(spec).expanduser())
        elif place == "robustbench":
            if means or stds:
                raise ShiftplugError("a robustbench: model normalises its own input; leave out mean and std")
            network, own = build_robustbench(name, file, root)
            names = data_set_names(name.partition("/")[0])
        else:
            network, own, names = _build(place, name, file)
        preprocessing = replace(own, mean=means or own.mean, std=stds or own.std, size=sides or own.size)
        source = ModelSource(spec=spec, checkpoint=None if checkpoint is None else str(checkpoint))
        if file is not None and file.chosen is not None:
            source["weights"] = file.chosen
        model = Classifier(network, preprocessing, source, given or names).eval()
        if given and (outputs := _count_outputs(Classifier(network, preprocessing))):
            model.check_classes(outputs)
        model.checks_next_batch = True
        return model


@torch.no_grad()
def _count_outputs(model: Classifier) -> int | None:
    """None if only real images can tell, as when the number depends on their size."""
    size, channels = model.preprocessing.size, model.preprocessing.channels
    for sides in [size] if size else _USUAL_SIZES:
        with suppress(Exception):  # a model may fail in any way on a size that it was not made for
            features, logits = features_and_logits(model, model.mean.new_zeros(2, channels or 3, *sides))
            return logits.shape[1] if size or features is not None else None
    return None


def _build(place: str, name: str, file: Checkpoint | None) -> tuple[nn.Module, Preprocessing, ClassNames]:
    weights = None if file is None else file.weights
    if place in ("timm", "torchvision"):
        network, own, names = (build_timm if place == "timm" else build_torchvision)(name, weights)
    else:
        network, own, names = build_user(place, name), Preprocessing(), ClassNames()
    if file is not None:
        file.load_into(network)
    return network, own, names


def _per_channel(name: str, numbers: Numbers | None) -> tuple[float, ...] | None:
    if numbers is None:
        return None
    values = np.asarray(numbers).reshape(-1)
    if values.dtype.kind not in "uif" or len(values) not in (1, 3) or not np.isfinite(values).all():
        raise ShiftplugError(f"{name} takes one finite number, or one for each of three channels, not {numbers!r}")
    if values.max() > 10:  # far above any mean or std of [0, 1] pixels
        raise ShiftplugError(f"{name} must be on the [0, 1] scale; divide {numbers!r} by 255")
    return tuple(map(float, values))
