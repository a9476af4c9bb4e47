"""The options of `dc-pretrained`. The defaults were chosen on held-out training images. Imports no torch."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Gt

from plugin_dc._options import Ridge, Trained, Untrained, check_match_weights
from shiftplug import BackboneOptions


@dataclass(frozen=True, kw_only=True)
class PretrainedOptions(BackboneOptions):
    backbone: BackboneOptions.Specs = "timm:resnet18.a1_in1k"
    iterations: Annotated[int | None, Ge(0), "Steps of the images; left out, by ipc and the backbones"] = None
    real_images: Annotated[int, Gt(0), "The most real images of a class that are used"] = 256
    view_images: Annotated[int, Ge(0), "Those of them that are also matched in distorted views; 0 for none"] = 32
    init: Annotated[Literal["auto", "mosaic", "central"], "What the synthetic images start as"] = "auto"
    image_lr: Annotated[float, Gt(0), "The first step's size, as a share of a real image's contrast"] = 0.03
    untrained: Untrained = 0.3
    trained: Trained = 1.0
    ridge: Ridge = 0.3

    def __post_init__(self) -> None:
        if not self.backbone:
            raise ValueError("backbone cannot be empty; to condense for training from scratch, choose dc-fast")
        check_match_weights(self.untrained, self.trained)


def iterations_for(ipc: int, backbones: int) -> int:
    """More images of a class start nearer to the goal, and need fewer steps."""
    return backbones * max(30, 120 // ipc)
