"""Which providers suit which kind of training. Only photographs raise the question."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from shiftplug._core.plugins.backbone_options import takes_backbone
from shiftplug._core.plugins.options import list_options
from shiftplug._core.plugins.registry import Entry, registry
from shiftplug._data.image_set import ImageSet

_PHOTOGRAPH_SIDE = 64  # pixels, as satellite tiles have; CIFAR and the digits have 32 or fewer
_SAMPLE = 3
_EXAMPLE_BACKBONE = "timm:resnet18.a1_in1k"


def are_photographs(data: ImageSet) -> bool:
    """By the size that a few images are stored at, whatever size they are to be read at."""
    rows = torch.linspace(0, len(data) - 1, _SAMPLE, dtype=torch.float64).long().unique()
    return any(min(image.shape[:2]) >= _PHOTOGRAPH_SIDE for image in data.stored_images(rows))


@dataclass(frozen=True)
class ProviderAdvice:
    provider: str
    has_backbone: bool  # in this run
    for_pretrained: str
    for_scratch: str

    @classmethod
    def of(cls, provider: str, options: Mapping[str, Any]) -> Self:
        """A provider suits pretrained networks when it has a backbone, and training from scratch when it has none."""
        entry = registry().select("provider", provider)
        entries = [each for each in registry().entries if each.kind == "provider"]
        always = list(filter(_has_default_backbone, entries))
        others = [each for each in entries if each not in always]
        ways = [_names(always)] if always else []
        if optional := list(filter(takes_backbone, others)):
            ways.append(f"{_names(optional)} with -o backbone={_EXAMPLE_BACKBONE}")
        has_backbone = takes_backbone(entry) and entry.check(options)["backbone"] not in (None, [], ())
        return cls(entry.name, has_backbone, "; or ".join(ways), _names(others))

    @property
    def on_this_run(self) -> str:
        if self.has_backbone:
            return f"{self.provider} has a backbone here, so this set is for a pretrained network."
        return (
            f"{self.provider} has no backbone here, so this set is for training from scratch. "
            "A pretrained network can score near chance on small or synthetic images made this way."
        )


def _has_default_backbone(entry: Entry) -> bool:
    return takes_backbone(entry) and list_options(entry.options)["backbone"].default is not None


def _names(entries: list[Entry]) -> str:
    *most, last = list(dict.fromkeys(each.name for each in entries)) or ["none"]
    return f"{', '.join(most)} or {last}" if most else last
