"""The saved form of the memories. A change to any name here needs a new version, and a migration."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from plugin_vdp._plus.correction import Correction
from plugin_vdp._plus.memory import GROWTH, SETTLED, Domain, Memory
from plugin_vdp._plus.migration import OldMemory, migrated
from plugin_vdp._plus.prompt import Prompt
from plugin_vdp._plus.rounds import Round
from shiftplug import ShiftplugError
from shiftplug.toolkit import Domains

VERSION = 5

Shape = tuple[int, ...]
Tensors = Mapping[str, Tensor]


def as_tensors(by_shape: Mapping[Shape, Memory], prefix: str) -> dict[str, Tensor]:
    """Copies, on the CPU."""
    tree: dict[Any, Any] = {"version": VERSION}
    for index, (shape, memory) in enumerate(by_shape.items()):
        tree[index] = {
            "shape": shape,
            "detector": memory.detector.as_tensors(),
            "domains": {number: _domain_tree(domain) for number, domain in memory.domains.items()},
            "images": memory.images,
        }
    return flat(tree, prefix)


def _domain_tree(domain: Domain) -> dict[str, Any]:
    tree = {"seen": domain.seen, "latest": domain.latest, **correction_tree(domain.correction)}
    if work := domain.round:
        counts = work.piece, work.position, work.next_cost
        tree["round"] = {"serials": work.serials, "counts": counts, **correction_tree(work.earlier)}
    return tree


def correction_tree(correction: Correction) -> dict[str, Any]:
    tree: dict[str, Any] = {"prompt": correction.prompt.tensors(), "tensors": correction.tensors}
    if correction.simple is not None:  # it may be the identity, which has no tensors
        tree |= {"fitted": True, "simple": correction.simple.tensors()}
    if correction.fault:
        tree["fault"] = torch.tensor([*correction.fault.encode()], dtype=torch.uint8)
    return tree


def flat(tree: Mapping[Any, Any], prefix: str) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            tensors |= flat(value, f"{prefix}{name}.")
        else:
            tensors[f"{prefix}{name}"] = torch.as_tensor(value, device="cpu").clone().contiguous()
    return tensors


@torch.inference_mode(False)  # what is made in inference mode cannot be learned from
def from_tensors(saved: Tensors, model: nn.Module) -> dict[Shape, Memory]:
    """Of any version, without the prefix. It is on the CPU. A missing entry raises KeyError."""
    if (version := int(saved.get("version", 1))) > VERSION:
        raise ShiftplugError(f"its vdp-plus state has version {version}, and this reads up to {VERSION}; upgrade")
    saved = {key: tensor.to("cpu", copy=True) for key, tensor in saved.items()}
    if version < VERSION:
        return _from_old(migrated(saved, model))
    by_shape: dict[Shape, Memory] = {}
    while own := under(saved, str(len(by_shape))):
        by_shape[tuple(own["shape"].tolist())] = _memory(own)
    return by_shape


def _memory(saved: Tensors) -> Memory:
    detector = Domains.from_tensors(saved, "detector.")
    domains = {number: _domain(under(saved, f"domains.{number}")) for number in detector.numbers}
    images = {int(serial): image for serial, image in under(saved, "images").items()}
    return Memory(detector, domains, dict(sorted(images.items())))


def _domain(saved: Tensors) -> Domain:
    domain = Domain(correction_from(saved), int(saved["seen"]), int(saved["latest"]))
    if work := under(saved, "round"):
        serials, counts = tuple(work["serials"].tolist()), work["counts"].tolist()
        return replace(domain, round=Round(serials, correction_from(work), *counts))
    return domain


def correction_from(saved: Tensors) -> Correction:
    simple = Prompt.from_tensors(under(saved, "simple")) if "fitted" in saved else None
    fault = bytes(saved["fault"].tolist()).decode() if "fault" in saved else ""
    return Correction(Prompt.from_tensors(under(saved, "prompt")), under(saved, "tensors"), simple, fault)


def under(saved: Tensors, name: str) -> dict[str, Tensor]:
    start = f"{name}."
    return {key.removeprefix(start): value for key, value in saved.items() if key.startswith(start)}


def _from_old(old: OldMemory) -> dict[Shape, Memory]:
    """Each domain keeps its correction. One that had not settled learns again once it has new images."""
    by_shape: dict[Shape, Memory] = {}
    for shape in reversed(dict.fromkeys(domain.shape for domain in old.domains)):  # the latest came first
        own = [domain for domain in old.domains if domain.shape == shape]
        detector = Domains.known({domain.number: domain.statistics for domain in own})
        shifts = old.shifts if shape == old.domains[0].shape else 0
        seen = (SETTLED if each.settled else min(len(each.statistics), SETTLED) // GROWTH for each in own)
        by_shape[shape] = Memory(
            replace(detector, created=old.domain_count, current=own[0].number, shifts=shifts),
            {domain.number: Domain(domain.correction, count) for domain, count in zip(own, seen, strict=True)},
        )
    return by_shape
