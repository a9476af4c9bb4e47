"""The options of `dc-fast` and `dc-plus`. The defaults were chosen on held-out training images. Imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt

from plugin_dc._options import Ridge, Trained, Untrained, check_match_weights

Arch = Annotated[str | Callable[..., Any], "The network to learn on: a name, timm:NAME or FILE.py:FACTORY"]
Init = Literal["centres", "real", "noise"]


@dataclass(frozen=True, kw_only=True)
class SharedOptions:
    iterations: Annotated[int | None, Ge(0), "Trades time for accuracy; left out, by the size of the set"] = None
    pack: Annotated[bool, "Store four half-size images in each slot"] = False
    arch: Arch = "convnet-narrow"
    reuse: Annotated[int | None, Gt(0), "Iterations for each new network and real batch; left out, 1 to 4"] = None
    amp: Annotated[bool | None, "Take the real images' features in bfloat16; left out, off"] = None


@dataclass(frozen=True, kw_only=True)
class FastOptions(SharedOptions):
    outer: Annotated[int, Gt(0), "Image steps in an iteration"] = 2
    real_batch: Annotated[int, Gt(0), "Real images of a class, for each network"] = 32
    init: Annotated[Init, "What the synthetic images start as"] = "centres"
    image_lr: Annotated[float, Gt(0), "Adam's first learning rate for the images"] = 0.03
    untrained: Untrained = 1.0
    trained: Trained = 1.0
    ridge: Ridge = 0.3
    smooth: Annotated[float, Ge(0), "The weight of the images' total variation"] = 1.0

    def __post_init__(self) -> None:
        check_match_weights(self.untrained, self.trained)


@dataclass(frozen=True, kw_only=True)
class PlusOptions(SharedOptions):
    arch: Arch = "convnet-slim"
    soft_labels: Annotated[bool, "Learn each image's label too"] = False
    whiten: Annotated[bool | None, "Make the set for whitened input; left out, unless images are mostly blank"] = None
    flip: Annotated[bool | None, "A mirrored image keeps its class; left out, unless classes face one way"] = None
    networks: Annotated[int | None, Ge(0), "That train on the set as it changes; with 0, each is untrained"] = None
    real_batch: Annotated[int | None, Gt(0), "Real images of a class, for each network; left out, by classes"] = None
    image_lr: Annotated[float | None, Gt(0), "Adam's first learning rate for the images; left out, by networks"] = None
    means: Annotated[float | None, Ge(0), "The weight of the distance between mean features; left out, 0 or 1"] = None
    ridge: Annotated[float | None, Ge(1e-3), "The weight decay of the last layer; left out, by networks"] = None
