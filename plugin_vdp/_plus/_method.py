"""The method: it gathers batches into windows, and keeps what the learner makes of each."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from plugin_vdp._plus._backbone import Backbone
from plugin_vdp._plus._fit import Fitter
from plugin_vdp._plus._learner import Learner
from plugin_vdp._plus._memory import Memory
from plugin_vdp._plus._options import PRESETS, Options
from plugin_vdp._plus._prompt import Prompt
from plugin_vdp._plus._state import State
from shiftplug import Method, ShiftplugError
from shiftplug.toolkit import check_options, choose_preset, sample_images

_CLEAN = 64  # the most images that calibrate


class VDPPlus(Method):
    """A visual prompt that transforms the image. It is ours, not the paper's. `shiftplug plugins` lists the options."""

    reference: Tensor  # the statistics of the source data

    def __init__(self, model: nn.Module, *, seed: int = 0, **options: Any) -> None:
        o = check_options(Options, options)
        super().__init__(model, seed=seed)
        self.options, self.backbone = o, Backbone(self.model)
        self.provenance |= {"method": "vdp-plus", "options": self._recorded()}
        if o.calibrate is None and not self.backbone.norms:
            raise ShiftplugError(
                "vdp-plus needs the statistics of the source data, and this model has no BatchNorm to hold them; "
                "give the option calibrate a few dozen clean images"
            )
        self._source = self.backbone.stored() if o.calibrate is None else self._calibrated()

    @torch.no_grad()
    def _calibrated(self) -> Tensor:
        try:
            clean = sample_images(self.options.calibrate, self.model, _CLEAN, seed=self.seed)
            if len(clean) < 2:
                raise ShiftplugError("it has one image, and statistics need more")
            return self.backbone.calibrated(clean.to(self._anchor.device))
        except (ValueError, RuntimeError) as error:  # the second is the model's, on images that it cannot take
            raise ShiftplugError(f"option calibrate: {error}") from error

    def _recorded(self) -> dict[str, Any]:
        """Images that came from memory have no name to record."""
        named = isinstance(self.options.calibrate, str | Path)
        return vars(self.options) | {"calibrate": str(self.options.calibrate) if named else None}

    def prepare(self, shape: tuple[int, int, int]) -> None:
        o = self.options
        name = o.preset or choose_preset(shape)
        usual = PRESETS[name]
        self.preset = p = replace(usual, lr=usual.lr if o.lr is None else o.lr, window=o.window or usual.window)
        self.provenance["options"] = self._recorded() | {"preset": name, "lr": p.lr, "window": p.window}
        self.register_buffer("reference", self._source.clone())
        self.memory = State(Memory.empty(Prompt.blank(torch.zeros(1, *shape)).theta))

    def _learner(self) -> Learner:
        fitter = Fitter(self.backbone, self.reference.float(), self.options.without)
        return Learner(self.backbone, fitter, self.options, self.preset)

    def classify(self, images: Tensor) -> Tensor:
        images, memory, learner = images.float(), self.memory.value, self._learner()
        with self.backbone.exact():
            if len(images) < self.preset.window:  # too few to tell a shift, or to have statistics of their own
                return learner.answer(memory.present(images), images)
            return learner.meet(memory, images).logits

    @torch.no_grad()
    def step(self, images: Tensor) -> Tensor:
        images, memory, learner = images.float(), self.memory.value, self._learner()
        early = None
        if len(images) < self.preset.window:
            early = self.classify(images)
            if memory.waiting.shape[1:] == images.shape[1:]:
                images = torch.cat([memory.waiting, images])
            elif len(memory.waiting) and not memory.domains:
                warnings.warn("vdp-plus cannot adapt to small batches whose image size keeps changing", stacklevel=1)
            if len(images) < self.preset.window:
                self.memory.value = replace(memory, waiting=images)
                return early

        with self.backbone.exact():
            meeting = learner.meet(memory, images)
            memory = learner.learn(memory, meeting, images)
        self.memory.value = replace(memory, domains=memory.domains[: self.options.pool], waiting=images.new_empty(0))
        return meeting.logits if early is None else early

    def describe(self, images: Tensor) -> dict[str, Any]:
        images, memory = images.float(), self.memory.value
        told = {"shifts": memory.shifts, "domains": len(memory.domains)}
        with self.backbone.exact():
            whole = len(images) >= self.preset.window
            domain = self._learner().meet(memory, images).domain if whole else memory.present(images)
            if domain is None:
                return told | {"prompted": images, "domain": None, "settled": False, "summary": "no domain yet"}
            prompt, share = domain.leader.prompt, domain.leader.share
            said = [f"domain {domain.number}", *(prompt.summary(images) or ["no prompt"])]
            summary = "; ".join([*said, f"{share:.0%} own statistics"] if self.backbone.norms else said)
            return told | {
                "prompted": prompt(images),
                "domain": domain.number,
                "settled": domain.settled,
                "summary": summary,
            }
