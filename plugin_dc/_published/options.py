"""The options of `dc` and `dsa`. The defaults are the published recipes. Imports no torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Interval

Momentum = Annotated[float, Interval(ge=0, lt=1)]
Init = Annotated[Literal["noise", "real"], "What the synthetic images start as"]
Augment = Annotated[Literal["none", "dsa"], "How real and synthetic images are augmented, alike"]


@dataclass(frozen=True, kw_only=True)
class Options:
    arch: Annotated[str | Callable[..., Any], "One of the paper's networks, timm:NAME or FILE.py:FACTORY"] = "convnet"
    iterations: Annotated[int, Ge(0), "Freshly initialised networks to match on"] = 1000
    outer: Annotated[int | None, Gt(0), "Image steps on each network; left out, ipc chooses"] = None
    inner: Annotated[int | None, Ge(0), "Epochs of network training between them; left out, ipc chooses"] = None
    real_batch: Annotated[int, Gt(0), "Real images of a class in each gradient"] = 256
    init: Init = "noise"
    augment: Augment = "none"
    flip: Annotated[bool | None, "Let dsa mirror images; left out, unless the classes are called 0 to 9"] = None
    image_lr: Annotated[float | None, Gt(0), "SGD's rate for the images; left out, 0.1, or 0.01 for mlp"] = None
    image_momentum: Annotated[Momentum, "SGD's momentum for the images"] = 0.5
    network_lr: Annotated[float, Gt(0), "SGD's rate for the network"] = 0.01
    network_momentum: Annotated[Momentum, "0.5 at publication; 0 in the authors' later code"] = 0.5
    chunk: Annotated[int | None, Gt(0), "Real images in one pass; left out, what fits the CPU's cache or the GPU"] = (
        None
    )
    compile: Annotated[bool | None, "Use torch.compile; left out, off"] = None
    batched: Annotated[bool | None, "Match several classes in one pass; left out, on a GPU"] = None
    amp: Annotated[bool, "Take real gradients and train in bfloat16"] = False


@dataclass(frozen=True, kw_only=True)
class DSAOptions(Options):
    init: Init = "real"
    augment: Augment = "dsa"


def schedule(ipc: int) -> tuple[int, int]:
    """`outer` and `inner` for any `ipc`.

    The published pairs train each network for about 500 epochs: 500 / ipc, rounded up to a multiple of 5. This
    rule gives all of them, and stays within their range for other values.
    """
    outer = min(ipc, 50)
    return outer, 1 if ipc == 1 else min(50, 5 * math.ceil(100 / outer))
