"""`load_model`: from a spec to a classifier."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shiftplug._errors import ShiftplugError
from shiftplug._files import PathLike
from shiftplug._runtime import learning, seeded
from shiftplug.data._preprocessing import Preprocessing, Size, as_size
from shiftplug.models._checkpoint import load_weights, read_checkpoint
from shiftplug.models._classifier import Classifier
from shiftplug.models._timm import build_timm
from shiftplug.models._user import build_user

Numbers = float | Sequence[float]


def load_model(
    spec: str,
    *,
    checkpoint: PathLike | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    size: Size | None = None,
) -> Classifier:
    """Load "timm:NAME", "file.py:factory" or "package.module:factory", in eval mode.

    The result takes images on the [0, 1] scale, and normalises them itself by `mean` and `std`. `size` is what
    evaluation resizes images to. A timm model brings all three; `.preprocessing` has what is in force.
    """
    place, _, name = ("timm", "", spec[5:]) if spec.startswith("timm:") else spec.rpartition(":")
    if not (place and name):
        examples = f"{spec}:FACTORY" if spec.endswith(".py") else f"timm:{name or 'NAME'}, FILE.py:FACTORY"
        raise ShiftplugError(f"model {spec!r} is not a whole spec; write {examples} or package.module:FACTORY")
    means, stds, sides = _per_channel("mean", mean), _per_channel("std", std), as_size(size)
    if stds is not None and min(stds) <= 0:
        raise ShiftplugError(f"std must be above 0, not {min(stds):g}")

    with learning(), seeded(0):  # so that a model without a checkpoint is at least the same each time
        weights = None if checkpoint is None else read_checkpoint(checkpoint)
        network, own = build_timm(name, weights) if place == "timm" else (build_user(place, name), Preprocessing())
        if weights is not None and checkpoint is not None:
            load_weights(network, weights, checkpoint)
        preprocessing = replace(own, mean=means or own.mean, std=stds or own.std, size=sides or own.size)
        source = {"spec": spec, "checkpoint": None if checkpoint is None else str(checkpoint)}
        return Classifier(network, preprocessing, source).eval()


def _per_channel(name: str, numbers: Numbers | None) -> tuple[float, ...] | None:
    if numbers is None:
        return None
    values = np.asarray(numbers).reshape(-1)
    if values.dtype.kind not in "uif" or len(values) not in (1, 3) or not np.isfinite(values).all():
        raise ShiftplugError(f"{name} takes one finite number, or one for each of three channels, not {numbers!r}")
    if values.max() > 10:  # far above any mean or std of [0, 1] pixels
        raise ShiftplugError(f"{name} must be on the [0, 1] scale; divide {numbers!r} by 255")
    return tuple(map(float, values))
