"""What a sweep needs when it is given by names and paths, as `shiftplug evaluate` gives it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from shiftplug._adaptation.evaluation.domains import load_domains
from shiftplug._adaptation.evaluation.sweep import MethodConfig
from shiftplug._adaptation.method import Method
from shiftplug._core.errors import ShiftplugError, short_list
from shiftplug._core.plugins.registry import registry
from shiftplug._data.image_set import ImageSet


def continuing_from(state: Path, configs: Sequence[MethodConfig], model: nn.Module) -> list[MethodConfig]:
    """`configs`, with those of the method that was saved in `state` set to continue from it."""
    saved = Method.load(state, model).provenance["method"]
    continued = {config.name for config in configs if registry().select("method", config.name).name == saved}
    if not continued:
        raise ShiftplugError(f"{state} is a state of {saved}, which --method does not name")
    return [replace(config, state=state) if config.name in continued else config for config in configs]


def domain_loader(
    data: str, root: Path | None, corrupt: str | None, corruptions: str | None, options: Mapping[str, Any]
) -> Callable[[int | None, int], Mapping[str, ImageSet]]:
    """Gives the domains at a severity and a seed, reading each once. The seed matters only to regenerated ones."""

    @cache
    def load(severity: int | None, seed: int) -> Mapping[str, ImageSet]:
        return load_domains(
            data, root=root, corrupt=corrupt, corruptions=corruptions, severity=severity, seed=seed, **options
        )

    return lambda severity, seed: load(severity, seed if corrupt else 0)


def shared_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Of the options for reading one set, those that hold for another of the same kind too."""
    return {name: options[name] for name in ("file_column", "label_column", "pixel_range", "mask_map", "ignore")}


def load_clean(clean: str, data: str, root: Path | None, options: Mapping[str, Any]) -> ImageSet:
    """`options` are those for `data`."""
    sets = load_domains(clean, root=root, **(options if clean == data else shared_options(options)))
    if len(sets) > 1:
        raise ShiftplugError(f"--clean takes one set, and {clean} has several: {short_list(sets)}")
    return next(iter(sets.values()))
