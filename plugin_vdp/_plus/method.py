"""The method: route each image to a domain, answer it with that domain's prompt, and learn within a budget."""

from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from plugin_vdp._plus.backbone import Backbone
from plugin_vdp._plus.frozen.module import frozen
from plugin_vdp._plus.learning.classes import are_varied
from plugin_vdp._plus.learning.forward_only import ForwardLearner, look_of
from plugin_vdp._plus.learning.learner import Learner, has_work, sample_size
from plugin_vdp._plus.learning.stages import Domain, Settled
from plugin_vdp._plus.memory import Memory
from plugin_vdp._plus.options import PRESETS, Images, Options, Part
from plugin_vdp._plus.prompt.transform import Prompt
from plugin_vdp._plus.router import CLASS_TOLERANCE, Batch, has_changed, known_domains, relit, route
from plugin_vdp._plus.routing.mixture import NO_DOMAIN
from plugin_vdp._plus.routing.signature import signatures_of
from plugin_vdp._plus.state import MemoryModule
from shiftplug import Method, ShiftplugError
from shiftplug.toolkit import check_options, choose_preset, sample_images

_MAX_CALIBRATION_IMAGES = 64


class VDPPlus(Method, seed_globals=False):
    """A visual prompt that repairs and adjusts the image, in front of a frozen model. It is ours, not the paper's.

    Calling it on a batch adapts to it, and returns logits (N, classes). It is `shiftplug.adapt("vdp-plus", model)`.

    Args:
        model: Takes float images (N, C, H, W) on the [0, 1] scale, and returns logits (N, classes). It is copied.
        seed: The same seed and batches give the same logits.
        preset: Whose defaults; left out, image size chooses.
        calibrate: Clean images, which a model without BatchNorm needs.
        steps: Gradient steps in each new domain.
        lr: Their first learning rate; left out, the preset's.
        window: Distinct images before the first step; left out, the preset's.
        work: The most passes of the model that learning adds to a frame; a gradient is two.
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
        work: int = 6,
        threshold: float = 0.5,
        pool: int = 32,
        without: Part | None = None,
        **options: Any,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in Options.__dataclass_fields__}
        checked = check_options(Options, given | options)
        super().__init__(model, seed=seed)
        self.options = checked
        self.backbone = Backbone(self.model, logits_only=self.model.opaque or checked.without == "gradients")
        self.provenance |= {"method": "vdp-plus", "options": self._recorded()}
        self.register_constant("reference", self._source_statistics)

    @torch.no_grad()
    def _source_statistics(self) -> Tensor:
        if self.options.calibrate is None:
            if self.backbone.layers and not self.backbone.norms:
                raise ShiftplugError(
                    "vdp-plus needs the statistics of the source data, and this model has no BatchNorm to hold them; "
                    "give the option calibrate a few dozen clean images, or give without=gradients"
                )
            return self.backbone.stored()
        try:
            clean = sample_images(self.options.calibrate, self.model, _MAX_CALIBRATION_IMAGES, seed=self.seed)
            if len(clean) < 2:
                raise ShiftplugError("it has one image, and statistics need more")
            return self.backbone.calibrated(clean) if self.backbone.layers else look_of(clean)
        except (ValueError, RuntimeError) as error:  # the second is the model's, on images that it cannot take
            raise ShiftplugError(f"option calibrate: {error}") from error

    def _recorded(self) -> dict[str, Any]:
        """Images that came from memory have no name to record."""
        named = isinstance(self.options.calibrate, str | Path)
        return vars(self.options) | {"calibrate": str(self.options.calibrate) if named else None}

    def prepare(self, shape: tuple[int, int, int]) -> None:
        self.model.require_single_label("vdp-plus")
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

    def classify(self, images: Tensor) -> Tensor:
        return self._adapted(images)[0]

    def step(self, images: Tensor) -> Tensor:
        logits, memory = self._adapted(images)
        self.memory.value = memory.bounded(self.options.pool, partial(sample_size, preset=self.preset))
        return logits

    @torch.no_grad()
    def _adapted(self, images: Tensor) -> tuple[Tensor, Memory]:
        """The logits, and the memory after this batch."""
        images, memory, logits, start = images.float(), self.memory.value, [], 0
        with self.backbone.autocast_model_only():
            signatures = signatures_of(images)
            shot, changes = memory.shot.followed(images, signatures)
            for end, before in (*changes, (len(images), None)):
                if start < end:
                    answers, memory = self._adapted_to(memory, images[start:end], signatures[start:end])
                    logits.append(answers)
                if before is not None:
                    memory, start = relit(memory, images[end : end + 1], signatures[end : end + 1], before), end
        return torch.cat(logits), replace(memory, shot=shot)

    def _adapted_to(self, earlier: Memory, images: Tensor, signatures: Tensor) -> tuple[Tensor, Memory]:
        """The same, for frames between which no shot changes its look."""
        threshold, budget, logits = self.options.threshold, self.options.work * len(images), None
        batch = Batch.of(images, signatures, earlier)
        memory, numbers = route(earlier, batch, CLASS_TOLERANCE * threshold)

        # A change that a new class could make is a shift only if the classes are varied, so the model is asked.
        if len(batch.newcomers) and has_changed(memory, len(batch.newcomers), threshold):
            budget, logits = budget - len(images), self._answer(memory, numbers, images)
            if are_varied(memory.with_predictions(logits[batch.distinct]).predictions, logits.shape[1]):
                (memory, numbers), logits = route(earlier, batch, threshold), None

        if waiting := [domain for domain, _ in _domains_of(memory, numbers) if has_work(domain)]:
            memory = reduce(Memory.with_progress, self._learner(memory).share_out(waiting, budget), memory)
        if logits is None or waiting:
            logits = self._answer(memory, numbers, images)
        return logits, memory.with_predictions(logits[batch.distinct])

    def _learner(self, memory: Memory) -> Learner:
        kind = Learner if self.backbone.layers else ForwardLearner
        return kind(self.backbone, self.reference.float(), self.options, self.preset, memory.agnostic, self.generator)

    def _answer(self, memory: Memory, numbers: Tensor, images: Tensor) -> Tensor:
        """One pass for each image. Those under the model's own statistics go through it together."""
        prompted, own = _prompted(memory, numbers, images), torch.ones_like(numbers, dtype=torch.bool)
        passes = [(rows, domain.statistics) for domain, rows in _domains_of(memory, numbers) if len(domain.statistics)]
        if not passes:
            return self.backbone.logits(prompted, images.new_empty(0))
        for rows, _ in passes:
            own &= ~rows
        passes += [(own, images.new_empty(0))] * bool(own.any())
        logits = torch.cat([self.backbone.logits(prompted[rows], statistics) for rows, statistics in passes])
        return logits[torch.cat([rows.nonzero()[:, 0] for rows, _ in passes]).argsort()]

    def build_frozen(self, *, domain: int | None = None, prompt_only: bool = False) -> nn.Module:
        """Each image under its own domain's prompt, or all under that of `domain`; with `prompt_only`, no model."""
        return frozen(self.model, self.memory.value.domains, domain, prompt_only)

    def describe(self, images: Tensor) -> dict[str, Any]:
        images, memory = images.float(), self.memory.value
        with self.backbone.autocast_model_only():
            numbers = known_domains(memory, images)
            details = {
                "prompted": _prompted(memory, numbers, images),
                "shifts": memory.shifts,
                "domains": len(memory.domains),
                "image_domains": [None if number == NO_DOMAIN else number for number in numbers.tolist()],
            }
            domain = max(_domains_of(memory, numbers), key=lambda pair: int(pair[1].sum()), default=(None,))[0]
            if domain is None:
                return details | {"domain": None, "stage": None, "settled": False, "summary": "no domain yet"}
            phrases = [f"domain {domain.number}", *(domain.prompt.summary(images) or ["no prompt"])]
            return details | {
                "domain": domain.number,
                "stage": type(domain.stage).__name__.lower(),
                "settled": isinstance(domain.stage, Settled),
                "summary": "; ".join(phrases + ["own statistics"] * bool(len(domain.statistics))),
            }


def _domains_of(memory: Memory, numbers: Tensor) -> list[tuple[Domain, Tensor]]:
    """Each domain that has images in the batch, with a mask of them."""
    present = set(numbers.tolist())
    return [(domain, numbers == domain.number) for domain in memory.domains if domain.number in present]


def _prompted(memory: Memory, numbers: Tensor, images: Tensor) -> Tensor:
    prompted = images
    for domain, rows in _domains_of(memory, numbers):
        if rows.all():
            return domain.prompt(images)
        if domain.prompt.changes_images:
            prompted = prompted.index_put((rows,), domain.prompt(images[rows]))
    return prompted
