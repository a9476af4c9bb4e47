"""The options of `vdp-plus`. docs/vdp-plus.md gives the reason for each default. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol, runtime_checkable

from annotated_types import Ge, Gt, Interval

Part = Literal[
    "lost",
    "pattern",
    "peaks",
    "denoise",
    "stretch",
    "whiten",
    "spectrum",
    "tone",
    "frame",
    "agnostic",
    "blend",
    "guard",
]


@runtime_checkable
class Images(Protocol):
    """A tensor, an array or a Dataset."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: Any, /) -> Any: ...


@dataclass(frozen=True, kw_only=True)
class Options:
    preset: Annotated[Literal["cifar", "imagenet"] | None, "Whose defaults; left out, image size chooses"] = None
    calibrate: Annotated[str | Path | Images | None, "Clean images, which a model without BatchNorm needs"] = None
    steps: Annotated[int, Ge(0), "Gradient steps in each new domain"] = 16
    lr: Annotated[float | None, Ge(0), "Their first learning rate; left out, the preset's"] = None
    window: Annotated[int | None, Ge(2), "Smaller batches are gathered to this many images; left out, the preset's"] = (
        None
    )
    threshold: Annotated[float, Gt(0), "The change in the input, in deviations between images, that is a shift"] = 0.5
    pool: Annotated[int, Interval(ge=1, le=1000), "The most domains that are remembered"] = 32
    without: Annotated[Part | None, "A part to leave out, to see what it adds"] = None


@dataclass(frozen=True, kw_only=True)
class Preset:
    """Numbers of images, but for `lr`. A large image tells more than a small one, and costs more."""

    lr: float
    window: int
    trial: int  # that a repair is tried on
    step: int  # in a gradient step
    learn: int  # that a domain's steps are spread over
    settle: int  # that its statistics are taken from, at least
    compare: int  # after which the guard decides, however close the candidates are


PRESETS = {
    "cifar": Preset(lr=0.2, window=32, trial=48, step=24, learn=96, settle=200, compare=400),
    "imagenet": Preset(lr=0.07, window=16, trial=16, step=8, learn=64, settle=128, compare=256),
}
