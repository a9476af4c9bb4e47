"""The providers that are compared. This imports no torch, so that a command can check its options at once."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from shiftplug._core.errors import ShiftplugError
from shiftplug._core.plugins.backbone_options import BackboneOptions, takes_backbone
from shiftplug._core.plugins.registry import Entry, registry
from shiftplug._core.provenance import FULL_DATA

RANDOM, CENTRAL = "random", "central"
DEFAULT_BACKBONE = "timm:resnet18.a1_in1k"
OWNER = "shiftplug"  # our distribution


def condenses_for_backbone(entry: Entry) -> bool:
    """The providers inside this package only select real images."""
    is_coreset = isinstance(entry.factory, str) and entry.factory.startswith("shiftplug.")
    return entry.kind == "provider" and takes_backbone(entry) and not is_coreset


def provider_to_compare(name: str | None) -> Entry:
    """Left out, the one that condenses for a backbone; of several, that of our own distribution."""
    if name is not None:
        entry = registry().select("provider", name)
        if entry.name in (RANDOM, CENTRAL, FULL_DATA):
            raise ShiftplugError(f"{entry.name} is in every comparison; name the provider to compare with it")
        return entry
    found = [entry for entry in registry().entries if condenses_for_backbone(entry)]
    found = [entry for entry in found if entry.owner == OWNER] or found
    if len(found) != 1:
        names = ", ".join(entry.name for entry in found)
        problem = f"several providers ({names}) condense" if found else "no provider condenses"
        failures = map(str, registry().failures)
        raise ShiftplugError("; ".join([f"{problem} for a backbone; name one with --provider", *failures]))
    return found[0]


def checked_options(entry: Entry, given: Mapping[str, Any]) -> dict[str, Any]:
    """The value of each option, except those of the backbone, which all the providers share."""
    shared = {field.name for field in fields(BackboneOptions)} if takes_backbone(entry) else set()
    if clash := sorted(shared & given.keys()):
        flag = clash[0].removeprefix("backbone_")
        raise ShiftplugError(f"all the sets share one backbone; give --{flag} in place of the option {clash[0]}")
    stand_in = {"backbone": DEFAULT_BACKBONE} if shared else {}  # the option may be required
    return {name: value for name, value in entry.check({**given, **stand_in}).items() if name not in shared}
