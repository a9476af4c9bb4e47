"""The entry point: the names, their options, and where their code is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from annotated_types import Gt

import shiftplug


@dataclass(frozen=True)
class Options:
    lr: Annotated[float, Gt(0), "The learning rate"] = 1e-3


@shiftplug.hookimpl
def register_methods(register: Callable[..., None]) -> None:
    register("tint", "shiftplug_example.work:Tint", options=Options, summary="Learns a colour offset")


@shiftplug.hookimpl
def register_providers(register: Callable[..., None]) -> None:
    register("means", "shiftplug_example.work:means", summary="Averages of real images")
