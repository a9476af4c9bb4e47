"""Prompts with drawn numbers, and a method that freezes as a `vdp-plus` which has settled on them."""

import math
from collections.abc import Collection

import torch
from torch import Tensor

import shiftplug
from plugin_vdp._plus.correction import Correction
from plugin_vdp._plus.frozen import frozen
from plugin_vdp._plus.prompt import Prompt
from plugin_vdp._plus.prompt.adjust import zero_theta
from shiftplug.toolkit import FILTERS, Domains, image_statistics

ONE_LINE = ("exposure", "levels", *FILTERS)
PARTS = ("impulses", "pattern", "peaks", "wiener", "denoise", *ONE_LINE, "theta")


def prompt_with(parts: Collection[str], images: Tensor, seed: int = 0) -> Prompt:
    """It has only the first one-line filter of `parts`."""
    generator = torch.Generator().manual_seed(seed)

    def drawn(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator)

    values = {
        "impulses": torch.cat([0.9 * (drawn(32) > 0.7), torch.tensor([0.03])]),
        "pattern": 0.05 * (drawn(1, *images.shape[1:]) - 0.3),
        "peaks": (0.5 + 2 * drawn(*images.shape[1:])).clamp(max=1),
        "denoise": True,
        "theta": 0.4 * (drawn(len(zero_theta(images))) - 0.5),
        "wiener": 0.7 + 0.6 * drawn(*images.shape[1:]),
    }
    return Prompt(
        **{part: value for part, value in values.items() if part in parts},
        filter=next((name for name in ONE_LINE if name in parts), None),
        mean=images.mean((0, 2, 3), keepdim=True),
    )


def drawn_refit(model: torch.nn.Module, seed: int) -> dict[str, Tensor]:
    """Other weights, and biases, for the first 70% of the convolutions."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, torch.nn.Conv2d)]
    for name, layer in layers[: math.ceil(0.7 * len(layers))]:
        tensors[f"{name}.weight"] = layer.weight * (0.8 + 0.4 * torch.rand(layer.weight.shape, generator=generator))
        tensors[f"{name}.bias"] = 0.1 * torch.randn(layer.out_channels, generator=generator)
    return tensors


class Settled(shiftplug.Method, seed_globals=False, tasks=("classification", "segmentation", "detection")):
    """It freezes as a `vdp-plus` that has a domain for each set of images, with the parts that go with them."""

    def __init__(self, model: torch.nn.Module, domains: list[tuple[Tensor, Collection[str]]]) -> None:
        super().__init__(model)
        stored = {name: value for name, value in self.model.named_buffers() if ".running_" in name}
        self.corrections, rows = {}, {}
        for number, (images, parts) in enumerate(domains, start=1):
            tensors = {name: value * (1 + 0.1 * number) for name, value in stored.items() if "statistics" in parts}
            tensors |= drawn_refit(self.model, number) if "refit" in parts else {}
            self.corrections[number] = Correction(prompt_with(parts, images, number), tensors)
            rows.setdefault(tuple(images.shape[1:]), {})[number] = image_statistics(images)
        self.memory = {
            shape: (Domains.known(own), {number: self.corrections[number] for number in own})
            for shape, own in rows.items()
        }
        self(domains[0][0][:1])

    def build_frozen(self, *, domain: int | None = None, prompt_only: bool = False) -> torch.nn.Module:
        return frozen(self.model, self.memory, domain=domain, prompt_only=prompt_only)
