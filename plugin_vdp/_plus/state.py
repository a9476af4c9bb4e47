"""The saved form of the memory of domains: an explicit schema, so that the code's own names are free to change."""

from collections.abc import Callable, Iterator, Mapping
from itertools import count, takewhile
from typing import Any, Self

import torch
from torch import Tensor, nn

from plugin_vdp._plus.fit import AdamState
from plugin_vdp._plus.guard import Candidate
from plugin_vdp._plus.memory import Domain, Memory
from plugin_vdp._plus.prompt import Prompt
from plugin_vdp._plus.signature import Signature
from shiftplug import ShiftplugError

VERSION = 2

# Each record's entries: the saved name, the field, and its type. A type in a list stands for any number of them.
_SCHEMA: dict[type, list[tuple[str, str, Any]]] = {
    Memory: [
        ("domains", "domains", [Domain]),
        ("domain_count", "count", int),
        ("shifts", "shifts", int),
        ("waiting", "waiting", Tensor),
        ("sample", "sample", Tensor),
        ("change_sums", "change_sums", Tensor),
        ("fitted_count", "fitted_count", int),
    ],
    Domain: [
        ("number", "number", int),
        ("signature", "signature", Signature),
        ("start", "start", Prompt),
        ("adam", "adam_state", AdamState),
        ("candidates", "candidates", [Candidate]),
        ("images_seen", "seen", int),
        ("settled", "settled", bool),
        ("class_runs", "class_runs", bool),
    ],
    Signature: [
        ("shape", "shape", Tensor),
        ("count", "count", int),
        ("mean", "mean", Tensor),
        ("variance", "variance", Tensor),
    ],
    Prompt: [
        ("lost", "lost", Tensor),
        ("pattern", "pattern", Tensor),
        ("peaks", "peaks", Tensor),
        ("denoise", "denoise", bool),
        ("theta", "theta", Tensor),
        ("mean", "mean", Tensor),
    ],
    AdamState: [
        ("steps", "steps", int),
        ("theta", "theta", Tensor),
        ("first_moment", "first_moment", Tensor),
        ("second_moment", "second_moment", Tensor),
    ],
    Candidate: [
        ("prompt", "prompt", Prompt),
        ("share", "share", float),
        ("count", "count", int),
        ("statistics", "statistics", Tensor),
        ("prediction", "prediction", Tensor),
        ("entropy", "entropy", float),
    ],
}

# Version 1 has no entry `version`, and these names in place of today's.
_FROM_VERSION_1 = {
    "met": "domain_count",
    "lessons": "change_sums",
    "learned": "fitted_count",
    "descent": "adam",
    "seen": "images_seen",
    "runs": "class_runs",
    "done": "steps",
    "gradient": "first_moment",
    "square": "second_moment",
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
        if version == 1:
            own = {".".join(_FROM_VERSION_1.get(part, part) for part in key.split(".")): own[key] for key in own}
        try:
            self._take(own)
        except KeyError as error:  # a part of a memory is of no use, so the present one stays
            missing.append(f"{prefix}{error.args[0]}")

    def _take(self, tensors: Mapping[str, Tensor]) -> None:
        with torch.inference_mode(False):
            self.value = _build(Memory, tensors, "", self._anchor.device)


def _flatten(value: Any, kind: Any, prefix: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(kind, list):
        for index, item in enumerate(value):
            yield from _flatten(item, kind[0], f"{prefix}{index}.")
    elif kind in _SCHEMA:
        for name, field, part in _SCHEMA[kind]:
            yield from _flatten(getattr(value, field), part, f"{prefix}{name}.")
    elif kind is Tensor:
        yield prefix[:-1], value.clone(memory_format=torch.contiguous_format)  # safetensors refuses shared ones
    else:
        yield prefix[:-1], torch.tensor(value, dtype=torch.float64 if kind is float else None, device="cpu")


def _build(kind: Any, tensors: Mapping[str, Tensor], prefix: str, device: torch.device) -> Any:
    if isinstance(kind, list):
        places = takewhile(lambda at: any(key.startswith(at) for key in tensors), (f"{prefix}{i}." for i in count()))
        return tuple(_build(kind[0], tensors, place, device) for place in places)
    if kind in _SCHEMA:
        return kind(**{field: _build(part, tensors, f"{prefix}{name}.", device) for name, field, part in _SCHEMA[kind]})
    tensor = tensors[prefix[:-1]]
    return tensor.to(device, copy=True) if kind is Tensor else kind(tensor)
