"""The options of the baselines that learn. A method's defaults are its authors'. Imports no torch."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Interval

from shiftplug._options import WHOLE_EPOCHS

_SHARE = Interval(ge=0, le=1)


@dataclass(frozen=True, kw_only=True)
class TentOptions:
    preset: Annotated[Literal["cifar", "imagenet"] | None, "Whose defaults; left out, image size chooses"] = None
    optimizer: Annotated[Literal["adam", "sgd"] | None, "sgd has Nesterov momentum 0.9; left out, the preset's"] = None
    lr: Annotated[float | None, Ge(0), "The learning rate; left out, the preset's"] = None


@dataclass(frozen=True, kw_only=True)
class CottaOptions(TentOptions):
    ema: Annotated[float, _SHARE, "The share of itself that the teacher keeps at a step"] = 0.999
    restore: Annotated[float | None, _SHARE, "The chance that a weight goes back to the source's at a step"] = None
    confidence: Annotated[float | None, _SHARE, "The source model's mean confidence below which it augments"] = None
    augmentations: Annotated[int, Gt(0), "The augmented copies that the teacher then averages"] = 32
    symmetric: Annotated[bool | None, "Use the symmetric cross-entropy; left out, the preset's"] = None


@dataclass(frozen=True, kw_only=True)
class RoidOptions(TentOptions):
    momentum: Annotated[float, _SHARE, "The share of a weight kept at a step; the rest is the source's"] = 0.99
    temperature: Annotated[float, Gt(0), "Lower gives certain and diverse images more weight"] = 1 / 3
    consistency: Annotated[bool, "Also train for agreement with an augmented copy"] = True
    prior_correction: Annotated[bool, "Scale the logits by the batch's class prior"] = True


@dataclass(frozen=True, kw_only=True)
class CoresetOptions:
    epochs: Annotated[int, Gt(0), "Of the ConvNet's training on all the data"] = WHOLE_EPOCHS
