"""The saved form of the memory of domains: an explicit schema, so that the code's own names are free to change."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from itertools import count, takewhile
from typing import Any, Self

import torch
from torch import Tensor, nn

from plugin_vdp._plus.learning.descent import Descent
from plugin_vdp._plus.learning.guard import Trial
from plugin_vdp._plus.learning.stages import (
    Collecting,
    Comparing,
    Domain,
    Learning,
    Measuring,
    Provisional,
    Searching,
    Settled,
)
from plugin_vdp._plus.memory import Memory
from plugin_vdp._plus.migration import migrated
from plugin_vdp._plus.prompt.transform import Prompt
from plugin_vdp._plus.routing.group import Group
from plugin_vdp._plus.routing.repeats import Scenes
from plugin_vdp._plus.routing.shot import Shot
from shiftplug import ShiftplugError

VERSION = 4

# The order is part of the format, so it is not taken from `Stage`.
_STAGES = (Collecting, Searching, Learning, Comparing, Measuring, Provisional, Settled)

# Each record's saved names and their types, in the order of its fields. A type in a list stands for any number of them.
# Types in a tuple stand for one of them, whose index is saved as `kind`.
_SCHEMA: dict[type, dict[str, Any]] = {
    Memory: {
        "domains": [Domain],
        "domain_count": int,
        "arrivals": int,
        "current": int,
        "shifts": int,
        "scenes": Scenes,
        "predictions": Tensor,
        "theta_sums": Tensor,
        "learned_count": int,
        "shot": Shot,
    },
    Shot: {"thumbnail": Tensor, "signature": Tensor, "frames": int, "changed": int},
    Scenes: {"thumbnails": Tensor, "signatures": Tensor},
    Domain: {
        "number": int,
        "members": Group,
        "share": float,
        "prompt": Prompt,
        "statistics": Tensor,
        "stage": _STAGES,
        "rounds": int,
    },
    Group: {"arrivals": Tensor, "signatures": Tensor, "images": Tensor},
    Prompt: {
        "lost": Tensor,
        "pattern": Tensor,
        "peaks": Tensor,
        "denoise": bool,
        "exposure": bool,
        "levels": bool,
        "theta": Tensor,
        "mean": Tensor,
    },
    Collecting: {"needed": int, "rival": Prompt},
    Searching: {"images": Tensor, "rival": Prompt, "parts_tried": int, "trials": [Trial]},
    Learning: {"descent": Descent},
    Comparing: {"images": Tensor, "trials": [Trial]},
    Measuring: {"images": Tensor, "logits_to_beat": Tensor, "blended": Trial, "early": Trial},
    Provisional: {},
    Settled: {},
    Trial: {"prompt": Prompt, "statistics": Tensor, "logits": Tensor},
    Descent: {
        "start": Prompt,
        "steps": int,
        "theta": Tensor,
        "average": Tensor,
        "statistics": Tensor,
        "gradients": Tensor,
        "pending": Tensor,
    },
}


class MemoryModule(nn.Module):
    """Holds a `Memory` in `value`, so that it is moved, saved and loaded with the rest of the method.

    Its tensors follow the module's device but not its precision: a prompt's arithmetic needs float32.
    """

    _anchor: Tensor

    def __init__(self, value: Memory) -> None:
        super().__init__()
        self.value = value
        self.register_buffer("_anchor", torch.empty(0), persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._take(dict(_flatten(self.value, Memory, "")))
        return self

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}version"] = torch.tensor(VERSION)
        destination.update(_flatten(self.value, Memory, prefix))

    def _load_from_state_dict(
        self, state_dict: dict[str, Tensor], prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        own = {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}
        if (version := int(own.get("version", 1))) > VERSION:
            raise ShiftplugError(f"its vdp-plus state has version {version}, and this reads up to {VERSION}; upgrade")
        try:
            if version == 3:  # it followed no shot
                own |= _flatten(Shot(torch.empty(0), torch.empty(0), 0, 0), Shot, "shot.")
            self._take(own if version >= 3 else dict(_flatten(migrated(own, version), Memory, "")))
        except KeyError as error:  # a part of a memory is of no use, so the present one stays
            missing.append(f"{prefix}{error.args[0]}")

    def _take(self, tensors: Mapping[str, Tensor]) -> None:
        with torch.inference_mode(False):
            self.value = _build(Memory, tensors, "", self._anchor.device)


def _flatten(value: Any, kind: Any, prefix: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(kind, list):
        for index, item in enumerate(value):
            yield from _flatten(item, kind[0], f"{prefix}{index}.")
    elif isinstance(kind, tuple):
        yield from _flatten(kind.index(type(value)), int, f"{prefix}kind.")
        yield from _flatten(value, type(value), prefix)
    elif kind in _SCHEMA:
        for (name, part), field in zip(_SCHEMA[kind].items(), fields(value), strict=True):
            yield from _flatten(getattr(value, field.name), part, f"{prefix}{name}.")
    elif kind is Tensor:
        yield prefix[:-1], value.clone(memory_format=torch.contiguous_format)  # safetensors refuses shared ones
    else:
        yield prefix[:-1], torch.tensor(value, dtype=torch.float64 if kind is float else None, device="cpu")


def _build(kind: Any, tensors: Mapping[str, Tensor], prefix: str, device: torch.device) -> Any:
    if isinstance(kind, list):
        places = takewhile(lambda at: any(key.startswith(at) for key in tensors), (f"{prefix}{i}." for i in count()))
        return tuple(_build(kind[0], tensors, place, device) for place in places)
    if isinstance(kind, tuple):
        return _build(kind[int(tensors[f"{prefix}kind"])], tensors, prefix, device)
    if kind in _SCHEMA:
        return kind(*(_build(part, tensors, f"{prefix}{name}.", device) for name, part in _SCHEMA[kind].items()))
    tensor = tensors[prefix[:-1]]
    return tensor.to(device, copy=True) if kind is Tensor else kind(tensor)
