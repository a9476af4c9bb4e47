"""How a backbone is to be trained. This imports no torch, so that a command can check its flags at once."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass

from shiftplug._core.errors import ShiftplugError, whole_number

TRAININGS = ("probe", "fine-tune")
STEPS = 40  # of the fine-tune


@dataclass(frozen=True)
class Recipe:
    steps: int  # none for the probe
    networks: int

    @property
    def fine_tunes(self) -> bool:
        return self.steps > 0


def recipe_for(training: str | None, steps: int | None, networks: int) -> Recipe:
    """Left out, `training` is the probe."""
    if training not in (None, *TRAININGS):
        raise ShiftplugError(f"unknown training {training!r}; choose {' or '.join(TRAININGS)}")
    networks = whole_number("networks", networks)
    if training == "fine-tune":
        return Recipe(STEPS if steps is None else whole_number("steps", steps), networks)
    if steps is not None:
        raise ShiftplugError("steps are those of a fine-tune, and a probe has none; set training to fine-tune")
    if networks > 1:
        warnings.warn(f"a probe always gives the same result, so it is fitted once, not {networks} times", stacklevel=1)
    return Recipe(0, 1)


def refuse_mixed_settings(
    has_backbone: bool, for_backbone: Mapping[str, object], from_scratch: Mapping[str, object]
) -> None:
    """Refuse a setting, by its name, that is given but belongs to the other kind of training."""
    for name, value in (from_scratch if has_backbone else for_backbone).items():
        if value is not None and has_backbone:
            raise ShiftplugError(
                f"{name} is for networks trained from scratch; leave it out, or leave out the backbone"
            )
        if value is not None:
            raise ShiftplugError(f"{name} is for a pretrained model; give a backbone, such as timm:resnet18.a1_in1k")
