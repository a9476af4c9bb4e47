"""The options of `vdp-plus`. Imports no torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol, runtime_checkable

from annotated_types import Ge, Gt, Interval
from pydantic import BeforeValidator

Part = Literal[
    "grey-world",
    "auto-contrast",
    "gamma",
    "clahe",
    "lost",
    "pattern",
    "peaks",
    "denoise",
    "exposure",
    "levels",
    "stretch",
    "whiten",
    "spectrum",
    "tone",
    "frame",
    "statistics",
    "rehearsal",
    "wiener",
    "refit",
    "blend",
    "guard",
    "gradients",
]
# A saved state may name the domain-agnostic prompt, which later ones lack anyway.
_SAVED_PART = BeforeValidator(lambda part: None if part == "agnostic" else part)


@runtime_checkable
class Images(Protocol):
    """A tensor, an array or a Dataset."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: Any, /) -> Any: ...


@dataclass(frozen=True, kw_only=True)
class Options:
    preset: Annotated[Literal["cifar", "imagenet"] | None, "Whose defaults; left out, image size chooses"] = None
    calibrate: Annotated[
        str | Path | Images | None, "Clean images, to rehearse a fault on; needed without BatchNorm"
    ] = None
    steps: Annotated[int, Ge(0), "Gradient steps in each round of a classifier's domain"] = 16
    lr: Annotated[float | None, Ge(0), "Their first learning rate; left out, the preset's"] = None
    window: Annotated[int | None, Ge(2), "Distinct images before anything is fitted; left out, the preset's"] = None
    work: Annotated[int, Ge(3), "The most passes of the model that learning adds to a frame; a gradient is two"] = 6
    threshold: Annotated[float, Gt(0), "The change in the input, in standard deviations, that is a shift"] = 0.5
    pool: Annotated[int, Interval(ge=1, le=1000), "The most domains that are remembered"] = 32
    without: Annotated[Part | None, _SAVED_PART, "A part to leave out, to see what it adds"] = None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The options, with a preset's defaults filled in. A large image tells more than a small one, and costs more."""

    lr: float
    window: int
    search_images: int  # that a simple candidate is tested on
    test_images: int  # that a fitted one is tested on, and that statistics are measured on
    step_images: int  # in a gradient step
    probes: int  # images in a step by finite differences
    rehearsed_images: int = 0  # clean ones that a candidate is tested on
    refit_images: int = 0  # the most that the refit and Wiener's filter are fitted to
    depth: float = 1  # the fraction of the BatchNorm layers, from the first, that may get a domain's statistics
    steps: int = 0
    without: frozenset[str] = frozenset()


PRESETS = {
    "cifar": Settings(
        lr=0.2,
        window=96,
        search_images=16,
        test_images=96,
        step_images=16,
        probes=48,
        rehearsed_images=32,
        refit_images=128,
    ),
    "imagenet": Settings(
        lr=0.07,
        window=32,
        search_images=16,
        test_images=32,
        step_images=4,
        probes=8,
        rehearsed_images=12,
        refit_images=64,
    ),
}
# For masks and boxes, where a rehearsal gained nothing, and did harm in fog.
# A few frames show few things, which the statistics of later layers would erase.
FOR_FRAMES = Settings(
    lr=0,
    window=4,
    search_images=4,
    test_images=4,
    step_images=1,
    probes=1,
    depth=1 / 8,
)
