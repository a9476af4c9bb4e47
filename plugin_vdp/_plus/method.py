"""The method: it gathers batches into windows, and keeps what the learner makes of each."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from plugin_vdp._plus.backbone import Backbone
from plugin_vdp._plus.fit import PromptFitter
from plugin_vdp._plus.learner import DomainLearner
from plugin_vdp._plus.memory import Memory
from plugin_vdp._plus.options import PRESETS, Images, Options, Part
from plugin_vdp._plus.prompt import Prompt
from plugin_vdp._plus.state import MemoryModule
from shiftplug import Method, ShiftplugError
from shiftplug.toolkit import check_options, choose_preset, sample_images

_MAX_CALIBRATION_IMAGES = 64


class VDPPlus(Method, seed_globals=False):
    """A visual prompt that repairs and adjusts the image, in front of a frozen model. It is ours, not the paper's.

    Calling it on a batch returns logits (N, classes), then adapts. It is `shiftplug.adapt("vdp-plus", model)`.

    Args:
        model: Takes float images (N, C, H, W) on the [0, 1] scale, and returns logits (N, classes). It is copied.
        seed: The same seed and batches give the same logits.
        preset: Whose defaults; left out, image size chooses.
        calibrate: Clean images, which a model without BatchNorm needs.
        steps: Gradient steps in each new domain.
        lr: Their first learning rate; left out, the preset's.
        window: Smaller batches are gathered to this many images; left out, the preset's.
        threshold: The change in the input, in deviations between images, that is a shift.
        pool: The most domains that are remembered.
        without: A part to leave out, to see what it adds.
        **options: Any other keyword is refused, with the valid names.

    Example:
        >>> method = VDPPlus(model, window=8)
        >>> method(images).shape, method.inspect(images)["domain"]
        (torch.Size([12, 3]), 1)
    """

    reference: Tensor  # the statistics of the source data

    def __init__(
        self,
        model: nn.Module,
        *,
        seed: int = 0,
        preset: Literal["cifar", "imagenet"] | None = None,
        calibrate: str | Path | Images | None = None,
        steps: int = 16,
        lr: float | None = None,
        window: int | None = None,
        threshold: float = 0.5,
        pool: int = 32,
        without: Part | None = None,
        **options: Any,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in Options.__dataclass_fields__}
        checked = check_options(Options, given | options)
        super().__init__(model, seed=seed)
        self.options, self.backbone = checked, Backbone(self.model)
        self.provenance |= {"method": "vdp-plus", "options": self._recorded()}
        self.register_constant("reference", self._source_statistics)

    @torch.no_grad()
    def _source_statistics(self) -> Tensor:
        if self.options.calibrate is None:
            if not self.backbone.norms:
                raise ShiftplugError(
                    "vdp-plus needs the statistics of the source data, and this model has no BatchNorm to hold them; "
                    "give the option calibrate a few dozen clean images"
                )
            return self.backbone.stored()
        try:
            clean = sample_images(self.options.calibrate, self.model, _MAX_CALIBRATION_IMAGES, seed=self.seed)
            if len(clean) < 2:
                raise ShiftplugError("it has one image, and statistics need more")
            return self.backbone.calibrated(clean)
        except (ValueError, RuntimeError) as error:  # the second is the model's, on images that it cannot take
            raise ShiftplugError(f"option calibrate: {error}") from error

    def _recorded(self) -> dict[str, Any]:
        """Images that came from memory have no name to record."""
        named = isinstance(self.options.calibrate, str | Path)
        return vars(self.options) | {"calibrate": str(self.options.calibrate) if named else None}

    def prepare(self, shape: tuple[int, int, int]) -> None:
        options = self.options
        name = options.preset or choose_preset(shape)
        usual = PRESETS[name]
        self.preset = replace(
            usual, lr=usual.lr if options.lr is None else options.lr, window=options.window or usual.window
        )
        self.provenance["options"] = self._recorded() | {
            "preset": name,
            "lr": self.preset.lr,
            "window": self.preset.window,
        }
        self.memory = MemoryModule(Memory.empty(Prompt.blank(torch.zeros(1, *shape)).theta))

    def _learner(self) -> DomainLearner:
        fitter = PromptFitter(self.backbone, self.reference.float(), self.options.without, self.generator)
        return DomainLearner(self.backbone, fitter, self.options, self.preset)

    def classify(self, images: Tensor) -> Tensor:
        images, memory, learner = images.float(), self.memory.value, self._learner()
        with self.backbone.autocast_model_only():
            if len(images) < self.preset.window:  # too few to tell a shift, or to have statistics of their own
                return learner.answer(memory.present(images), images)
            return learner.predict_window(memory, images).logits

    @torch.no_grad()
    def step(self, images: Tensor) -> Tensor:
        images, memory, learner = images.float(), self.memory.value, self._learner()
        answered = None
        if len(images) < self.preset.window:
            answered = self.classify(images)
            if memory.waiting.shape[1:] == images.shape[1:]:
                images = torch.cat([memory.waiting, images])
            elif len(memory.waiting) and not memory.domains:
                warnings.warn("vdp-plus cannot adapt to small batches whose image size keeps changing", stacklevel=1)
            if len(images) < self.preset.window:
                self.memory.value = replace(memory, waiting=images)
                return answered

        with self.backbone.autocast_model_only():
            result = learner.predict_window(memory, images)
            memory = learner.learn(memory, result, images)
        self.memory.value = replace(memory, domains=memory.domains[: self.options.pool], waiting=images.new_empty(0))
        return result.logits if answered is None else answered

    def describe(self, images: Tensor) -> dict[str, Any]:
        images, memory = images.float(), self.memory.value
        details = {"shifts": memory.shifts, "domains": len(memory.domains)}
        with self.backbone.autocast_model_only():
            whole = len(images) >= self.preset.window
            domain = self._learner().predict_window(memory, images).domain if whole else memory.present(images)
            if domain is None:
                return details | {"prompted": images, "domain": None, "settled": False, "summary": "no domain yet"}
            prompt, share = domain.leader.prompt, domain.leader.share
            phrases = [f"domain {domain.number}", *(prompt.summary(images) or ["no prompt"])]
            summary = "; ".join([*phrases, f"{share:.0%} own statistics"] if self.backbone.norms else phrases)
            return details | {
                "prompted": prompt(images),
                "domain": domain.number,
                "settled": domain.settled,
                "summary": summary,
            }
