"""Reads the states of versions 1 and 2. A settled domain keeps its prompt and statistics; any other searches again."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import count, takewhile

import torch
from torch import Tensor

from plugin_vdp._plus.learning.stages import Collecting, Domain, Settled
from plugin_vdp._plus.memory import Memory
from plugin_vdp._plus.options import Options
from plugin_vdp._plus.prompt.transform import Prompt
from plugin_vdp._plus.router import CLASS_TOLERANCE, Batch, route
from plugin_vdp._plus.routing.group import Group
from plugin_vdp._plus.routing.signature import signatures_of

_MAX_DRAWN_SIGNATURES = 256  # for one domain
_BLOCKINESS = (0.2, 0.25)  # a mean and a variance that cover any domain, for the feature that these versions lack

# Version 1 has these names in place of version 2's.
_FROM_VERSION_1 = {"met": "domain_count", "lessons": "change_sums", "learned": "fitted_count", "descent": "adam"}


def migrated(saved: Mapping[str, Tensor], version: int) -> Memory:
    """The memory, on the CPU. A missing entry raises KeyError."""
    renamed = _FROM_VERSION_1 if version == 1 else {}
    saved = {".".join(renamed.get(part, part) for part in key.split(".")): saved[key].cpu() for key in saved}
    places = takewhile(lambda at: any(key.startswith(at) for key in saved), (f"domains.{i}." for i in count()))
    domains = tuple(_domain(saved, place, share=float(index == 0)) for index, place in enumerate(places))
    memory = replace(
        Memory.empty(saved["change_sums"][0]),
        domains=domains,
        count=int(saved["domain_count"]),
        current=domains[0].number if domains else 0,
        shifts=int(saved["shifts"]),
        theta_sums=saved["change_sums"],
        learned_count=int(saved["fitted_count"]),
    )
    for images in (saved["sample"], saved["waiting"]):
        if len(images):
            memory, _ = route(
                memory, Batch.of(images, signatures_of(images), memory), CLASS_TOLERANCE * Options.threshold
            )
    return memory


def _domain(saved: Mapping[str, Tensor], at: str, share: float) -> Domain:
    prompt = _prompt(saved, f"{at}candidates.0.prompt.")
    statistics = saved[f"{at}candidates.0.statistics"] if saved[f"{at}candidates.0.share"] else torch.empty(0)
    so_far = replace(_prompt(saved, f"{at}start."), theta=saved[f"{at}adam.theta"])
    stage = Settled() if saved[f"{at}settled"] else Collecting(1, so_far)
    return Domain(int(saved[f"{at}number"]), _members(saved, f"{at}signature."), share, prompt, statistics, stage)


def _prompt(saved: Mapping[str, Tensor], at: str) -> Prompt:
    tensors = {name: saved[at + name] for name in ("lost", "pattern", "peaks", "theta", "mean")}
    return Prompt(**tensors, denoise=bool(saved[f"{at}denoise"]), exposure=False, levels=False)


def _members(saved: Mapping[str, Tensor], at: str) -> Group:
    """Only the signatures' mean and variance were saved, so draws that have just those stand in for them."""
    size = min(max(int(saved[f"{at}count"]), 2), _MAX_DRAWN_SIGNATURES)
    moments = torch.stack([saved[f"{at}mean"], saved[f"{at}variance"]])
    mean, variance = torch.cat([moments, torch.tensor(_BLOCKINESS)[:, None]], dim=1)
    draws = torch.randn(size, len(mean), generator=torch.Generator().manual_seed(0))
    signatures = mean + variance.sqrt() * (draws - draws.mean(0)) / draws.std(0, correction=0)
    return Group(torch.arange(-size, 0), signatures, torch.empty(0, *saved[f"{at}shape"].tolist()))
