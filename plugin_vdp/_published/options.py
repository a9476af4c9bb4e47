"""The options of `vdp`. docs/methods/vdp.md gives the reason for each default. Imports no torch."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Interval

Placement = Literal["random", "center", "top-left", "top-right", "bottom-left", "bottom-right"]

# The paper's best side on ImageNet's 224 pixels, and the same fraction of CIFAR's 32.
SIZES = {"cifar": 4, "imagenet": 30}


@dataclass(frozen=True, kw_only=True)
class Options:
    preset: Annotated[Literal["cifar", "imagenet"] | None, "Whose defaults; left out, image size chooses"] = None

    update: Annotated[Literal["prompts", "model"], "model also updates the weights, as cotta does"] = "prompts"
    specific: Annotated[bool, "Use the domain-specific prompt"] = True
    agnostic: Annotated[bool, "Use the domain-agnostic prompt"] = True
    size: Annotated[int | None, Gt(0), "A prompt's side in pixels; left out, the preset's"] = None
    placement: Annotated[Placement, "Where the prompts go; random moves them at each batch"] = "random"
    distance: Annotated[int, "Pixels from the specific prompt to the agnostic one; negative is left"] = 0

    lr: Annotated[float, Ge(0), "The student's learning rate"] = 5e-4
    optimizer: Annotated[Literal["adam", "sgd"], "The student's optimizer; sgd has momentum 0.9"] = "adam"
    ema: Annotated[float, Interval(ge=0, le=1), "The decay of the teacher's moving average"] = 0.99
    restore: Annotated[float, Interval(ge=0, le=1), "The chance that a student's value goes back to 0 at a step"] = 0.01
    augment: Annotated[Literal["cotta", "flip", "noise"], "h, applied to the teacher's input"] = "cotta"
    predictor: Annotated[Literal["teacher", "student"], "Whose prediction is returned"] = "teacher"
    statistics: Annotated[Literal["batch", "stored"], "What BatchNorm normalises by"] = "batch"

    alpha: Annotated[float, Ge(0), "The weight of the homeostatic term"] = 1.0
    xi: Annotated[float, Gt(0), "Keeps Lambda finite where a parameter did not move"] = 1e-3
    delta: Annotated[Literal["domain", "step"], "Lambda divides by a domain's change, or its last step's"] = "domain"
    threshold: Annotated[float, Ge(0), "The change in mean confidence that ends a domain"] = 0.25

    def __post_init__(self) -> None:
        if self.update == "model" and (self.augment, self.predictor, self.statistics) != ("cotta", "teacher", "batch"):
            raise ValueError("update=model takes cotta's augment, predictor and statistics; leave those out")
