"""The settings that a network is trained with on a set: the papers', or those that the set has of its own."""

import math
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal, cast

from annotated_types import Ge, Gt, Interval, Predicate
from pydantic import TypeAdapter, ValidationError

from shiftplug._condensation.networks.augment import AUGMENTATIONS, check_augment, may_flip
from shiftplug._condensation.networks.full_training import BATCH_SIZE, SGD, step_rate_factor
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._condensation.sets.contents import has_own_training
from shiftplug._core.errors import ShiftplugError, whole_number
from shiftplug._core.plugins.legacy import with_declarations
from shiftplug._core.provenance import SetRecord

PROTOCOLS = ("set", "paper")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults are the condensation paper's."""

    augment: str
    epochs: Annotated[int, Gt(0)]
    batch_size: Annotated[int, Gt(0)] = BATCH_SIZE
    lr: Annotated[float, Gt(0), Predicate(math.isfinite)] = SGD["lr"]
    momentum: Annotated[float, Interval(ge=0, lt=1)] = SGD["momentum"]
    weight_decay: Annotated[float, Ge(0), Predicate(math.isfinite)] = SGD["weight_decay"]
    schedule: Literal["step", "cosine"] = "step"
    whitening: bool = False
    soft_labels: bool = False

    def rate_factor(self, step: int, steps_per_epoch: int) -> float:
        if self.schedule == "cosine":
            return (1 + math.cos(math.pi * step / (self.epochs * steps_per_epoch))) / 2
        return step_rate_factor(step // steps_per_epoch, self.epochs)

    @property
    def record(self) -> dict[str, Any]:
        """A score's protocol. The last three settings are named only where they are not the paper's."""
        usual = {"schedule": "step", "whitening": False, "soft_labels": False}
        return {key: value for key, value in asdict(self).items() if key not in usual or value != usual[key]}


def check_protocol(protocol: str) -> None:
    if protocol not in PROTOCOLS:
        raise ShiftplugError(f"unknown protocol {protocol!r}; protocols: {', '.join(PROTOCOLS)}")


def with_flip(augment: str, flip: bool) -> str:
    return augment if flip or f"{augment}-no-flip" not in AUGMENTATIONS else f"{augment}-no-flip"


def recipe_of(
    small: CondensedSet, protocol: str, augment: str | None, epochs: int | None, test_source: str | None = None
) -> Recipe:
    """`augment` and `epochs` are the user's, and come first."""
    check_protocol(protocol)
    check_augment(augment)
    hints: dict[str, Any] = dict(with_declarations(cast(SetRecord, small.provenance))["training"])
    flip = hints.pop("flip", may_flip(small.classes))
    if protocol == "set":
        hints |= {"whitening": small.whitening is not None, "soft_labels": small.soft_labels is not None}
    elif has_own_training(small):
        hints = {}
    if augment is None:
        origin = small.provenance.get("data", {})  # a user's folder may be recorded under that name too
        is_named = origin.get("kind") != "user" or "holdout" in origin
        mnist = test_source == "mnist" or (is_named and origin.get("source") == "mnist")
        augment = hints.get("augment", "crop-scale-rotate" if mnist else "none")
        if not (isinstance(augment, str) and augment in AUGMENTATIONS):
            raise ShiftplugError(f"the set asks for the unknown augmentation {augment!r}; choose one with augment")
    hints["augment"] = with_flip(augment, flip)
    hints.setdefault("epochs", 300 if augment == "none" else 1000)
    if epochs is not None:
        hints["epochs"] = whole_number("epochs", epochs)
    try:
        return TypeAdapter(Recipe).validate_python(hints)
    except ValidationError as error:
        first = error.errors()[0]
        raise ShiftplugError(
            f"the set asks to be trained with {first['loc'][0]} {first['input']!r}, which cannot work "
            f"({first['msg']}); choose the protocol paper"
        ) from None
