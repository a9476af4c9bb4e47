"""Warnings that a score will not mean what its reader expects."""

import warnings
from collections.abc import Sequence

from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._core.provenance import SetRecord
from shiftplug._models.backbones.backbone import Backbone


def warn_if_made_for_backbone(made: SetRecord) -> None:
    """For a set that is about to train a network from scratch."""
    if specs := [each["spec"] for each in made.get("backbones", [])]:
        warnings.warn(
            f"{_name(made)} was made for a pretrained model, but is scored on a network trained from scratch, which "
            f"is slow and scores far lower; give --backbone {specs[0]} (backbone= in Python)",
            stacklevel=1,
        )


def warn_unless_made_for_backbone(
    small: CondensedSet, made: SetRecord, test_sides: Sequence[int], backbone: Backbone
) -> None:
    """For a set that is about to train `backbone`. `test_sides` are a test image's as it is read."""
    height, width = small.images.shape[2:]
    way_out = "make it with a provider that takes a backbone"
    if "loss" in small.provenance and not made.get("backbones"):
        problem = f"was learned at {height} x {width} for networks trained from scratch"
        way_out += ", or score it without one"
    elif 2 * min(height, width) <= min(test_sides):
        problem = f"has images of only {height} x {width}, and the test images keep their detail"
    else:
        return
    warnings.warn(f"{_name(made)} {problem}, so expect a low score on {backbone.name}; {way_out}", stacklevel=1)


def warn_if_near_chance(made: SetRecord, network: str, accuracy: float, classes: int, advise: bool = True) -> None:
    """Near chance means below 1.5 times the accuracy of guessing, and within 10 points of it."""
    chance = 100 / classes
    if classes > 1 and accuracy < chance + min(chance / 2, 10):
        advice = "; `shiftplug compare` shows what a pretrained model gets from this data" if advise else ""
        warnings.warn(
            f"{_name(made)} scores {accuracy:.1f}% on {network}, which is near chance: guessing among {classes} "
            f"classes gives {chance:.1f}%{advice}",
            stacklevel=1,
        )


def _name(made: SetRecord) -> str:
    return made.get("file") or (f"the {made['provider']} set" if "provider" in made else "the set")
