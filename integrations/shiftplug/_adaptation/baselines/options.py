"""The baselines' options. Each default is its authors'. Imports no torch, so that listing plugins stays quick."""

from collections.abc import Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Interval

FRACTION = Interval(ge=0, le=1)

_Margin = Annotated[float, FRACTION, "It learns from images below this fraction of the maximum entropy"]
_Decay = Annotated[float, FRACTION, "The decay of the teacher's moving average"]


def choose_preset(shape: tuple[int, int, int]) -> Literal["cifar", "imagenet"]:
    """Choose between the field's two sets of defaults by image size.

    Args:
        shape: An image's (C, H, W).

    Returns:
        "cifar" up to a shorter side of 64 pixels, and "imagenet" above.

    Example:
        >>> choose_preset((3, 32, 32)), choose_preset((3, 224, 224))
        ('cifar', 'imagenet')
    """
    return "cifar" if min(shape[1:]) <= 64 else "imagenet"


@dataclass(frozen=True, kw_only=True)
class GradientOptions:
    preset: Annotated[
        Literal["cifar", "imagenet", "segmentation"] | None,
        "Which published defaults to use; left out, the task and the image size choose",
    ] = None
    optimizer: Annotated[Literal["adam", "sgd"] | None, "sgd has momentum 0.9; left out, the preset's"] = None
    lr: Annotated[float | None, Ge(0), "The learning rate; left out, the preset's"] = None


@dataclass(frozen=True, kw_only=True)
class CoTTAOptions(GradientOptions):
    ema: _Decay = 0.999
    restore: Annotated[float | None, FRACTION, "The chance that a weight goes back to the source's at a step"] = None
    confidence: Annotated[float | None, FRACTION, "It augments where the source's confidence is below this"] = None
    augmentations: Annotated[int, Gt(0), "The copies that the teacher then averages; at most 14 in segmentation"] = 32
    symmetric: Annotated[bool | None, "Use the symmetric cross-entropy; left out, the preset's"] = None


@dataclass(frozen=True, kw_only=True)
class ROIDOptions(GradientOptions):
    momentum: Annotated[float, FRACTION, "The fraction of a weight kept at a step; the rest is the source's"] = 0.99
    temperature: Annotated[float, Gt(0), "Lower gives certain and diverse images more weight"] = 1 / 3
    consistency: Annotated[bool, "Also train for agreement with an augmented copy"] = True
    prior_correction: Annotated[bool, "Scale the logits by the batch's class prior"] = True


@dataclass(frozen=True, kw_only=True)
class ETAOptions(GradientOptions):
    entropy_margin: _Margin = 0.4
    similarity: Annotated[
        float | None, Ge(0), "It skips a prediction this like the recent ones, by cosine; left out, the classes choose"
    ] = None


@dataclass(frozen=True, kw_only=True)
class EATAOptions(ETAOptions):
    calibrate: Annotated[str | Path | Sized | None, "Clean images, without which it has no Fisher term"] = None
    fisher_images: Annotated[int, Gt(0), "The most of those that are used"] = 2000
    fisher_weight: Annotated[float | None, Ge(0), "The weight of that term; left out, the preset's"] = None


@dataclass(frozen=True, kw_only=True)
class RDumbOptions(ETAOptions):
    reset_every: Annotated[int, Gt(0), "The batches after which it goes back to the source's weights"] = 1000


@dataclass(frozen=True, kw_only=True)
class SAROptions(GradientOptions):
    entropy_margin: _Margin = 0.4
    radius: Annotated[float, Ge(0), "How far uphill the gradient is taken: the paper's rho"] = 0.05
    reset_below: Annotated[float, Ge(0), "The average loss below which it goes back to the source's weights"] = 0.2


@dataclass(frozen=True, kw_only=True)
class DeYOOptions(GradientOptions):
    entropy_margin: _Margin = 0.5
    plpd: Annotated[float, Interval(ge=-1, le=1), "The least fall in top probability when the patches move"] = 0.2
    patches: Annotated[int, Ge(2), "The patches along each side"] = 4


@dataclass(frozen=True, kw_only=True)
class RoTTAOptions(GradientOptions):
    memory: Annotated[int, Interval(ge=1, le=100_000), "The images that it keeps, and trains on"] = 64
    update_every: Annotated[int, Ge(1), "The images that arrive between two steps"] = 64
    ema: _Decay = 0.999  # the paper's 1 - nu
    alpha: Annotated[float, FRACTION, "The memory's weight in BatchNorm's statistics at a step"] = 0.05
    timeliness: Annotated[float, Ge(0), "The weight of age in choosing the image to drop"] = 1.0
    uncertainty: Annotated[float, Ge(0), "The weight of entropy in that choice"] = 1.0


@dataclass(frozen=True, kw_only=True)
class LAMEOptions:
    affinity: Annotated[Literal["rbf", "knn", "linear"], "How the similarity of two images is measured"] = "rbf"
    neighbours: Annotated[int, Gt(0), "Those that knn links, and whose distance is the width of rbf"] = 5


@dataclass(frozen=True, kw_only=True)
class NEOOptions:
    rate: Annotated[
        float | None, Interval(gt=0, le=1), "Each batch's weight in the mean, as in NEO-Continual; left out, all count"
    ] = None


@dataclass(frozen=True, kw_only=True)
class VPTTAOptions:
    lr: Annotated[float, Ge(0), "Adam's learning rate"] = 0.05
    alpha: Annotated[float, Interval(gt=0, le=1), "The fraction of each side of the spectrum in the prompt"] = 0.01
    memory: Annotated[int, Gt(0), "The latest prompts that are kept"] = 41  # the authors' code keeps one over its 40
    neighbours: Annotated[int, Gt(0), "The kept prompts that a new one starts from"] = 16
    warm_up: Annotated[float, Gt(0), "tau: higher keeps an image's own statistics in use for longer"] = 5.0


@dataclass(frozen=True, kw_only=True)
class TokenPromptOptions:
    calibrate: Annotated[str | Path | Sized | None, "Clean, unlabelled images, which it needs"] = None
    clean_images: Annotated[int, Ge(2), "The most of those that are used"] = 300


@dataclass(frozen=True, kw_only=True)
class DPCoreOptions(TokenPromptOptions):
    entropy_margin: Annotated[float, FRACTION, "Clean images count below this fraction of the maximum entropy"] = 0.355
    tokens: Annotated[int, Gt(0), "The length of a prompt"] = 8
    lr: Annotated[float, Ge(0), "AdamW's learning rate"] = 0.1
    steps: Annotated[int, Gt(0), "Those that train a new prompt"] = 50
    ratio: Annotated[float, Ge(0), "rho: the mixture must leave less than this fraction of the distance"] = 0.8
    temperature: Annotated[float, Gt(0), "tau: lower gives the nearest prompt more weight in the mixture"] = 3.0
    alpha: Annotated[float, FRACTION, "A batch's weight in an update of the coreset"] = 0.999


@dataclass(frozen=True, kw_only=True)
class FOAOptions(TokenPromptOptions):
    tokens: Annotated[int, Gt(0), "The length of the prompt"] = 3
    population: Annotated[int, Ge(6), "The new prompts that are tried on each batch"] = 27
    discrepancy: Annotated[float, Ge(0), "lambda: the weight of the statistics beside the entropy"] = 0.4
