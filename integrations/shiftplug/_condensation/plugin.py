"""The coresets register through the same hook as everybody else. Imports no torch."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Gt

from shiftplug._core.plugins.backbone_options import BackboneOptions
from shiftplug._core.plugins.hooks import Register, hookimpl


@dataclass(frozen=True, kw_only=True)
class CoresetOptions:
    epochs: Annotated[int | None, Gt(0), "Of the ConvNet's training on all the data: 2, or enough for 300 steps"] = None


@dataclass(frozen=True, kw_only=True)
class FeatureOptions(BackboneOptions, CoresetOptions):
    """With a backbone, no ConvNet is trained."""


@hookimpl
def register_providers(register: Register) -> None:
    register("random", "shiftplug._condensation.coresets:random", summary="Real images, chosen at random")
    for name, function, options, summary in (
        ("central", "central", FeatureOptions, "Real images nearest to the k-means centres of their features"),
        ("herding", "herding", FeatureOptions, "Real images whose features have the class's mean"),
        ("k-center", "k_center", FeatureOptions, "Real images whose features lie far apart"),
        ("forgetting", "forgetting", CoresetOptions, "Real images that training most often forgets"),
    ):
        factory = f"shiftplug._condensation.coresets:{function}"
        register(name, factory, options=options, summary=summary, quick_options={"epochs": 1})
