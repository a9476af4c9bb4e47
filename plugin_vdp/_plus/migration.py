"""Reads the saved memories of versions 1 to 4. Frames and unfinished work in them are left behind."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from plugin_vdp._plus.correction import Correction
from plugin_vdp._plus.layers import Layers
from plugin_vdp._plus.prompt import Prompt

_SETTLED = 6  # the number of that stage, in versions 3 and 4
_MAX_DRAWN_ROWS = 256  # of image statistics for one domain, which is enough to stand for a Gaussian
_BLOCKINESS = (0.2, 0.25)  # a mean and a variance that cover any domain, for the feature that versions 1 and 2 lack


@dataclass(frozen=True)
class OldDomain:
    number: int
    shape: tuple[int, ...]  # (C, H, W), of the images that it learned on
    statistics: Tensor  # a row of image statistics for each of its images
    correction: Correction  # that its images got when it was saved
    settled: bool


@dataclass(frozen=True)
class OldMemory:
    domains: list[OldDomain]
    domain_count: int  # of all that were ever met, so no number is higher
    shifts: int


def migrated(saved: Mapping[str, Tensor], model: nn.Module) -> OldMemory:
    """From the memory's tensors, on the CPU and without their prefix. A missing entry raises KeyError.

    If the memory was learned with the model's frozen BatchNorm layers thawed, they must be thawed in `model` too.
    """
    version = int(saved.get("version", 1))
    read = _domain_of_version_3 if version >= 3 else _domain_of_version_1
    count = len({key.split(".")[1] for key in saved if key.startswith("domains.")})
    domains = [read(saved, f"domains.{index}.", model) for index in range(count)]
    return OldMemory(domains, int(saved["met" if version == 1 else "domain_count"]), int(saved["shifts"]))


def _domain_of_version_3(saved: Mapping[str, Tensor], at: str, model: nn.Module) -> OldDomain:
    filters = [name for name in ("exposure", "levels") if saved[f"{at}prompt.{name}"]]  # never both
    prompt = _prompt(saved, f"{at}prompt.").replace(filter=filters[0] if filters else None)
    return OldDomain(
        number=int(saved[f"{at}number"]),
        shape=tuple(saved[f"{at}members.images"].shape[1:]),
        statistics=saved[f"{at}members.signatures"].clone(),
        correction=Correction(prompt, _batch_norm_tensors(saved[f"{at}statistics"], model)),
        settled=int(saved[f"{at}stage.kind"]) == _SETTLED,
    )


def _domain_of_version_1(saved: Mapping[str, Tensor], at: str, model: nn.Module) -> OldDomain:
    best = f"{at}candidates.0."
    tensors = _batch_norm_tensors(saved[f"{best}statistics"], model) if saved[f"{best}share"] else {}
    return OldDomain(
        number=int(saved[f"{at}number"]),
        shape=tuple(saved[f"{at}signature.shape"].tolist()),
        statistics=_drawn_statistics(saved, f"{at}signature."),
        correction=Correction(_prompt(saved, f"{best}prompt."), tensors),
        settled=bool(saved[f"{at}settled"]),
    )


def _prompt(saved: Mapping[str, Tensor], at: str) -> Prompt:
    """An empty tensor was a repair that is not made."""
    keys = {"impulses": "lost", "pattern": "pattern", "peaks": "peaks", "theta": "theta", "mean": "mean"}
    parts = {name: saved[at + key] for name, key in keys.items() if len(saved[at + key])}
    return Prompt.from_tensors(parts).replace(denoise=bool(saved[f"{at}denoise"]))


def _batch_norm_tensors(rows: Tensor, model: nn.Module) -> dict[str, Tensor]:
    """From a row of means and one of variances, with the channels of all layers side by side."""
    if not len(rows):
        return {}
    names = Layers(model).norms
    layers = [*names]
    if sum(layer.num_features for layer in layers) != rows.shape[1]:  # a classifier's frozen layers were left out
        layers = [layer for layer in layers if layer.track_running_stats]
    tensors: dict[str, Tensor] = {}
    for layer, (mean, variance) in zip(layers, rows.split([each.num_features for each in layers], dim=1), strict=True):
        tensors |= {f"{names[layer]}.running_mean": mean.clone(), f"{names[layer]}.running_var": variance.clone()}
    return tensors


def _drawn_statistics(saved: Mapping[str, Tensor], at: str) -> Tensor:
    """Only their mean and variance were saved, so draws that have just those stand in for them."""
    count = min(max(int(saved[f"{at}count"]), 2), _MAX_DRAWN_ROWS)
    moments = torch.stack([saved[f"{at}mean"], saved[f"{at}variance"]])
    mean, variance = torch.cat([moments, moments.new_tensor(_BLOCKINESS)[:, None]], dim=1)
    draws = torch.randn(count, len(mean), generator=torch.Generator().manual_seed(0), device="cpu")
    return mean + variance.sqrt() * (draws - draws.mean(0)) / draws.std(0, correction=0)
