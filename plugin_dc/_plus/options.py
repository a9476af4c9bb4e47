"""The options of `dc-plus`. The defaults were chosen on held-out training images. Imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from annotated_types import Ge, Gt

from plugin_dc._options import Amp, Pack


@dataclass(frozen=True, kw_only=True)
class PlusOptions:
    iterations: Annotated[int | None, Ge(0), "Steps of the images; left out, by the size of the set"] = None
    pack: Pack = False
    soft_labels: Annotated[bool, "Learn each image's label too"] = False
    whiten: Annotated[bool | None, "Make the set for whitened input; left out, unless images are mostly blank"] = None
    flip: Annotated[bool | None, "A mirrored image keeps its class; left out, unless classes face one way"] = None
    arch: Annotated[str | Callable[..., Any], "The network to learn on: a name, timm:NAME or FILE.py:FACTORY"] = (
        "convnet-narrow"
    )
    networks: Annotated[int | None, Ge(0), "That train on the set as it changes; with 0, each is untrained"] = None
    real_batch: Annotated[int | None, Gt(0), "Real images of a class in each step; left out, by the classes"] = None
    image_lr: Annotated[float | None, Gt(0), "Adam's first rate for the images; left out, by networks"] = None
    means: Annotated[
        float | None, Ge(0), "The weight of matching the classes' mean features; left out, by networks"
    ] = None
    ridge: Annotated[float | None, Ge(1e-3), "The weight decay of the last layer; left out, by networks"] = None
    amp: Amp = None
