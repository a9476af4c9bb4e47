"""The options of `dc`. The defaults are the published recipe. Imports no torch."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Gt, Interval

Momentum = Annotated[float, Interval(ge=0, lt=1)]


@dataclass(frozen=True, kw_only=True)
class Options:
    iterations: Annotated[int, Ge(0), "Freshly initialised networks to match on"] = 1000
    outer: Annotated[int | None, Gt(0), "Image steps on each network; left out, ipc chooses"] = None
    inner: Annotated[int | None, Ge(0), "Epochs of network training between them; left out, ipc chooses"] = None
    real_batch: Annotated[int, Gt(0), "Real images of a class in each gradient"] = 256
    init: Annotated[Literal["noise", "real"], "What the synthetic images start as"] = "noise"
    image_lr: Annotated[float, Gt(0), "SGD's rate for the images"] = 0.1
    image_momentum: Annotated[Momentum, "SGD's momentum for the images"] = 0.5
    network_lr: Annotated[float, Gt(0), "SGD's rate for the network"] = 0.01
    network_momentum: Annotated[Momentum, "0.5 at publication; 0 in the authors' later code"] = 0.5
    chunk: Annotated[int | None, Gt(0), "Real images in one pass; left out, what fits the cache"] = None


def schedule(ipc: int) -> tuple[int, int]:
    """`outer` and `inner` for any `ipc`.

    The published pairs train each network for about 500 epochs: 500 / ipc, rounded up to a multiple of 5. This
    rule gives all of them, and stays within their range for other values.
    """
    outer = min(ipc, 50)
    return outer, 1 if ipc == 1 else min(50, 5 * math.ceil(100 / outer))
