"""The saved form of the memories: explicit names, so that the code's own are free to change."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import torch
from torch import Tensor, nn

from plugin_vdp._plus.correction import Correction
from plugin_vdp._plus.memory import SETTLED, Domain, Memory
from plugin_vdp._plus.migration import OldMemory, migrated
from plugin_vdp._plus.prompt import Prompt
from plugin_vdp._plus.rounds import Round
from shiftplug import ShiftplugError
from shiftplug.toolkit import Domains

VERSION = 5

Shape = tuple[int, ...]
Tensors = Mapping[str, Tensor]


class Memories(nn.Module):
    """Holds a `Memory` for each image shape, the latest last, so that they are saved and loaded with the method."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.by_shape: dict[Shape, Memory] = {}
        self.models = (model,)  # for a migration; in a tuple, so that it is no submodule
        self.register_state_dict_post_hook(_on_save)
        self.register_load_state_dict_pre_hook(_on_load)


def _on_save(module: Memories, state: dict[str, Tensor], prefix: str, _: Any) -> None:
    state.update(as_tensors(module.by_shape, prefix))


def _on_load(
    module: Memories, state: dict[str, Tensor], prefix: str, _: Any, __: bool, missing: list[str], *___: Any
) -> None:
    with torch.inference_mode(False):
        own = {
            key.removeprefix(prefix): state.pop(key).to("cpu", copy=True) for key in [*state] if key.startswith(prefix)
        }
        if (version := int(own.get("version", 1))) > VERSION:
            raise ShiftplugError(f"its vdp-plus state has version {version}, and this reads up to {VERSION}; upgrade")
        try:
            module.by_shape = _from_tensors(own) if version == VERSION else _from_old(migrated(own, module.models[0]))
        except KeyError as error:  # a part of a memory is of no use, so the present one stays
            missing.append(f"{prefix}{error.args[0]}")


def as_tensors(by_shape: Mapping[Shape, Memory], prefix: str) -> dict[str, Tensor]:
    tree: dict[Any, Any] = {"version": VERSION}
    for index, (shape, memory) in enumerate(by_shape.items()):
        detector = {field.name: getattr(memory.detector, field.name) for field in fields(Domains)}
        domains = {number: _domain_tree(domain) for number, domain in memory.domains.items()}
        tree[index] = {"shape": shape, "detector": detector, "domains": domains, "images": memory.images}
    return _flat(tree, prefix)


def _domain_tree(domain: Domain) -> dict[str, Any]:
    def of(correction: Correction) -> dict[str, Any]:
        return {"prompt": correction.prompt.tensors(), "tensors": correction.tensors}

    tree = {"seen": domain.seen, "latest": domain.latest, **of(domain.correction)}
    if work := domain.round:
        tree["round"] = {
            "serials": work.serials,
            "counts": (work.piece, work.position, work.next_cost),
            **of(work.earlier),
        }
    return tree


def _flat(tree: Mapping[Any, Any], prefix: str) -> dict[str, Tensor]:
    """Copies, since safetensors refuses tensors that share memory."""
    tensors = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            tensors |= _flat(value, f"{prefix}{name}.")
        else:
            tensor = value if isinstance(value, Tensor) else torch.tensor(value, device="cpu")
            tensors[f"{prefix}{name}"] = tensor.clone(memory_format=torch.contiguous_format)
    return tensors


def _under(saved: Tensors, name: object) -> dict[str, Tensor]:
    return {key.removeprefix(f"{name}."): value for key, value in saved.items() if key.startswith(f"{name}.")}


def _from_tensors(saved: Tensors) -> dict[Shape, Memory]:
    by_shape: dict[Shape, Memory] = {}
    while own := _under(saved, len(by_shape)):
        values = ((field, own[f"detector.{field.name}"]) for field in fields(Domains))
        detector = Domains(**{field.name: each if field.type is Tensor else int(each) for field, each in values})  # type: ignore[arg-type]
        domains = {number: _domain(_under(own, f"domains.{number}")) for number in detector.numbers}
        images = {int(serial): image for serial, image in _under(own, "images").items()}
        by_shape[tuple(own["shape"].tolist())] = Memory(detector, domains, dict(sorted(images.items())))
    return by_shape


def _domain(saved: Tensors) -> Domain:
    def correction(saved: Tensors) -> Correction:
        return Correction(Prompt.from_tensors(_under(saved, "prompt")), _under(saved, "tensors"))

    domain = Domain(correction(saved), int(saved["seen"]), int(saved["latest"]))
    if work := _under(saved, "round"):
        counts = work["counts"].tolist()
        return replace(domain, round=Round(tuple(work["serials"].tolist()), correction(work), *counts))
    return domain


def _from_old(old: OldMemory) -> dict[Shape, Memory]:
    """Each domain keeps its correction. One that had not settled learns again once it has new images."""
    by_shape: dict[Shape, Memory] = {}
    for shape in dict.fromkeys(domain.shape for domain in reversed(old.domains)):
        own = [domain for domain in old.domains if domain.shape == shape]
        detector = Domains.known({domain.number: domain.statistics for domain in own})
        seen = (SETTLED if each.settled else min(len(each.statistics), SETTLED) // 4 for each in own)
        by_shape[shape] = Memory(
            replace(detector, created=old.domain_count, current=own[0].number, shifts=0 if by_shape else old.shifts),
            {domain.number: Domain(domain.correction, count) for domain, count in zip(own, seen, strict=True)},
        )
    return by_shape
