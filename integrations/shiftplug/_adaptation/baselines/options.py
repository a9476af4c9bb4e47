"""The options that the baselines which learn have in common. A method's defaults are its authors'. Imports no torch."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Interval

SHARE = Interval(ge=0, le=1)


@dataclass(frozen=True, kw_only=True)
class GradientOptions:
    preset: Annotated[
        Literal["cifar", "imagenet", "segmentation"] | None,
        "Which published defaults to use; left out, the task and the image size choose",
    ] = None
    optimizer: Annotated[Literal["adam", "sgd"] | None, "sgd has momentum 0.9; left out, the preset's"] = None
    lr: Annotated[float | None, Ge(0), "The learning rate; left out, the preset's"] = None


@dataclass(frozen=True, kw_only=True)
class SelectiveOptions(GradientOptions):
    entropy_margin: Annotated[float, SHARE, "It learns from images below this share of the highest entropy"] = 0.4


@dataclass(frozen=True, kw_only=True)
class ETAOptions(SelectiveOptions):
    similarity: Annotated[
        float | None, Ge(0), "It skips a prediction this like the recent ones, by cosine; left out, the classes choose"
    ] = None
