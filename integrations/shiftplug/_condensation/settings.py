"""What commands check before they import torch: the settings of `score` and `compare`, and the files beside a set."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from shiftplug._core.errors import ShiftplugError, in_words, whole_number
from shiftplug._core.files import PathLike
from shiftplug._core.limits import check_ipc
from shiftplug._core.plugins.backbone_options import BackboneOptions, takes_backbone
from shiftplug._core.plugins.options import list_options
from shiftplug._core.plugins.registry import Entry, registry
from shiftplug._core.provenance import FULL_DATA

DEFAULT_BACKBONE = "timm:resnet18.a1_in1k"
STEPS = 40  # of a fine-tune
OWNER = "shiftplug"  # our distribution


@dataclass(frozen=True, kw_only=True)
class SharedSettings:
    """The docstrings of `score` and `compare` explain these."""

    backbone: Any = None
    checkpoint: PathLike | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    size: int | Sequence[int] | None = None
    training: str | None = None
    steps: int | None = None
    limit: int | None = None
    seed: int = 0
    device: Any = None

    def __post_init__(self) -> None:
        whole_number("seed", self.seed, least=0)
        if self.training not in (None, "probe", "fine-tune"):
            raise ShiftplugError(f"unknown training {self.training!r}; choose probe or fine-tune")
        if self.backbone is not None and self.steps is not None and not self.fine_tune_steps:
            raise ShiftplugError("steps are those of a fine-tune, and a probe has none; set training to fine-tune")

    @property
    def fine_tune_steps(self) -> int:
        """0 for a probe."""
        if self.training != "fine-tune":
            return 0
        return STEPS if self.steps is None else whole_number("steps", self.steps)

    @property
    def loading(self) -> dict[str, Any]:
        """The keywords of `load_backbones`."""
        return {"checkpoint": self.checkpoint, "mean": self.mean, "std": self.std, "size": self.size}


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(SharedSettings):
    arch: Sequence[Any] = ("convnet",)
    networks: int = 1
    augment: str | None = None
    epochs: int | None = None
    whole_epochs: int | None = None  # for all the real data
    protocol: str = "set"
    amp: bool = False
    teacher: Any = None

    def check(self, spell: Callable[[str], str] = str, **more_from_scratch: object) -> None:
        """Refuse a setting that belongs to the other kind of training. `spell` gives the caller's name for it."""
        if self.backbone is None:
            foreign = {"training": self.training, "steps": self.steps, **self.loading}
            problem = f"is for a pretrained model; give a backbone, such as {DEFAULT_BACKBONE}"
        else:
            foreign = {"augment": self.augment, "epochs": self.epochs, "amp": self.amp or None, **more_from_scratch}
            foreign |= {"whole_epochs": self.whole_epochs, "teacher": self.teacher}
            foreign["arch"] = None if list(self.arch) == ["convnet"] else self.arch
            foreign["protocol"] = None if self.protocol == "set" else self.protocol
            problem = "is for networks trained from scratch; leave it out, or leave out the backbone"
        if given := [name for name, value in foreign.items() if value is not None]:
            raise ShiftplugError(f"{spell(given[0])} {problem}")
        if whole_number("networks", self.networks) > 1 and self.backbone is not None and not self.fine_tune_steps:
            warnings.warn(f"a probe is deterministic, so it is fitted once, not {self.networks} times", stacklevel=1)


@dataclass(frozen=True, kw_only=True)
class CompareSettings(SharedSettings):
    backbone: Any = DEFAULT_BACKBONE
    ipc: int | Iterable[int] = (1, 10)
    provider: str | None = None
    options: Mapping[str, Any] | None = None
    score_on: Any = None
    draws: int = 5
    seeds: int = 1
    keep_small_classes: bool = False
    allow_look_alikes: bool = False
    out: PathLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number("draws", self.draws)
        whole_number("seeds", self.seeds)
        if not self.ipcs:
            raise ShiftplugError("ipc takes one number or more")

    @cached_property
    def ipcs(self) -> list[int]:
        return sorted(set(map(check_ipc, self.ipc if isinstance(self.ipc, Iterable) else [self.ipc])))

    def own_options(self, entry: Entry) -> dict[str, Any]:
        """The value of each option of the provider, except those of the backbone, which all the providers share."""
        given = self.options or {}
        shared = {field.name for field in fields(BackboneOptions)} if takes_backbone(entry) else set()
        if clash := min(shared & given.keys(), default=None):
            flag = {"backbone_checkpoint": "checkpoint", "backbone_size": "size"}.get(clash, clash.replace("_", "-"))
            raise ShiftplugError(f"all the sets share one backbone; give --{flag} in place of the option {clash}")
        stand_in = {"backbone": DEFAULT_BACKBONE} if shared else {}  # the option may be required
        return {name: value for name, value in entry.check({**given, **stand_in}).items() if name not in shared}


def is_coreset(entry: Entry) -> bool:
    """The providers inside this package only select real images."""
    return isinstance(entry.factory, str) and entry.factory.startswith("shiftplug.")


def condenses_for_backbone(entry: Entry) -> bool:
    return entry.kind == "provider" and takes_backbone(entry) and not is_coreset(entry)


def provider_to_compare(name: str | None) -> Entry:
    """Left out, the one that condenses for a backbone; of several, that of our own distribution."""
    if name is not None:
        entry = registry().select("provider", name)
        if entry.name in ("random", "central", FULL_DATA):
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


def suited_providers() -> tuple[str, str]:
    """In words: the providers that suit a pretrained network, which have a backbone; and those for a fresh one."""
    entries = [each for each in registry().entries if each.kind == "provider"]
    able = list(filter(takes_backbone, entries))
    always = [each for each in able if list_options(each.options)["backbone"].default is not None]
    ways = [_names(always)] if always else []
    if optional := [each for each in able if each not in always]:
        ways.append(f"{_names(optional)} with -o backbone={DEFAULT_BACKBONE}")
    return "; or ".join(ways), _names([each for each in entries if each not in always])


def _names(entries: list[Entry]) -> str:
    return in_words(list(dict.fromkeys(each.name for each in entries)), " or ") or "none"


def base_name(file: Path) -> str:
    """Its name without the extension. In `run0.5`, the ".5" is not an extension."""
    return file.stem if file.suffix[1:].isalpha() else file.name


def contact_sheet_path(out: Path) -> Path:
    """Where the sheet goes, unless another file has that name."""
    return out.with_name(f"{base_name(out)}.png")


def labels_path(images: Path) -> Path | None:
    name = images.name.replace("images", "labels", 1)
    return None if name == images.name else images.with_name(name)


def checkpoint_path(out: Path) -> Path:
    return out.with_name(f"{out.name}.checkpoint")
