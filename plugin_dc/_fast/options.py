"""The options of `dc-fast`. The defaults were chosen on held-out training images. Imports no torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt

from plugin_dc._options import Amp, Pack, Ridge, Trained, Untrained, check_match_weights

Arch = Annotated[str | Callable[..., Any], "The network to match on: a name, timm:NAME or FILE.py:FACTORY"]


@dataclass(frozen=True, kw_only=True)
class FastOptions:
    iterations: Annotated[int | None, Ge(0), "Fresh networks, which trade time for accuracy; left out, by ipc"] = None
    pack: Pack = False
    arch: Arch = "convnet-narrow"
    outer: Annotated[int, Gt(0), "Image steps on each network and its real batch"] = 2
    real_batch: Annotated[int, Gt(0), "Real images of a class, for each network"] = 32
    init: Annotated[Literal["centres", "real", "noise"], "What the synthetic images start as"] = "centres"
    image_lr: Annotated[float, Gt(0), "Adam's first rate for the images"] = 0.03
    untrained: Untrained = 1.0
    trained: Trained = 1.0
    ridge: Ridge = 0.3
    smooth: Annotated[float, Ge(0), "The weight of the images' total variation"] = 1.0
    amp: Amp = None

    def __post_init__(self) -> None:
        check_match_weights(self.untrained, self.trained)


def iterations_for(images: int) -> int:
    """More images of a class take longer to settle: 300 iterations for one, 1,000 for four, and 2,000 from sixteen."""
    return min(2000, 300 * images, 100 * round(5 * math.sqrt(images)))
