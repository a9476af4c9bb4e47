"""The method: route each image to a domain, answer it with that domain's prompt, and learn within a budget."""

from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from plugin_vdp._plus.answers import joined
from plugin_vdp._plus.backbone import Backbone
from plugin_vdp._plus.by_domain import answered, domains_of, prompted
from plugin_vdp._plus.dense.guard import FrameGuard
from plugin_vdp._plus.dense.learner import DenseLearner
from plugin_vdp._plus.dense.views import view_size, views_of
from plugin_vdp._plus.frozen.examples import examples
from plugin_vdp._plus.frozen.module import frozen
from plugin_vdp._plus.learning.classes import are_varied
from plugin_vdp._plus.learning.forward_only import ForwardLearner
from plugin_vdp._plus.learning.learner import Learner, has_work, sample_size
from plugin_vdp._plus.learning.look import look_of
from plugin_vdp._plus.learning.stages import Settled
from plugin_vdp._plus.memory import Memory
from plugin_vdp._plus.options import FOR_FRAMES, PRESETS, Options
from plugin_vdp._plus.prompt.transform import Prompt
from plugin_vdp._plus.router import CLASS_TOLERANCE, Batch, after_light_change, has_changed, known_domains, route
from plugin_vdp._plus.routing.mixture import NO_DOMAIN
from plugin_vdp._plus.routing.signature import signatures_of
from plugin_vdp._plus.state import MemoryModule
from shiftplug import Method, ShiftplugError
from shiftplug.toolkit import check_options, choose_preset, thaw_batch_norms

_MAX_CALIBRATION_IMAGES = 64
_MAX_WHOLE_PIXELS = 2**21  # a classifier learns from the whole of a frame up to 1080p


class VDPPlus(Method, seed_globals=False, tasks=("classification", "segmentation", "detection")):
    """A visual prompt that repairs and adjusts the image, in front of a frozen model. It is ours, not the paper's.

    Calling it on a batch adapts to it, and answers as the model does. It is `shiftplug.adapt("vdp-plus", model)`.

    Args:
        model: Takes float images (N, C, H, W) on the [0, 1] scale, and returns logits (N, classes), a map of them,
            or boxes. It is copied.
        seed: The same seed and batches give the same logits.
        **options: Those that `shiftplug plugins` lists for `vdp-plus`. Any other is refused, with the valid names.

    Example:
        >>> method = VDPPlus(model, window=8)
        >>> method(images).shape, method.inspect(images)["domain"]
        (torch.Size([12, 3]), 1)
    """

    reference: Tensor  # the statistics of the source data

    def __init__(self, model: nn.Module, *, seed: int = 0, **options: Any) -> None:
        self.options = checked = check_options(Options, options)
        super().__init__(model, seed=seed)
        self.backbone = Backbone(self.model, logits_only=self.model.opaque or checked.without == "gradients")
        self.provenance |= {"method": "vdp-plus", "options": self._recorded()}
        if checked.calibrate is None:
            self.register_constant("reference", self._source_statistics)
        else:
            self.register_calibration("reference", checked.calibrate, _MAX_CALIBRATION_IMAGES, self._source_statistics)
        if self.backbone.layers and self.reference.shape[-1] not in (0, sum(self.backbone.widths)):  # as it was saved
            self._watch_frozen_batch_norms()

    def _watch_frozen_batch_norms(self) -> None:
        thaw_batch_norms(self.model)
        self.backbone = Backbone(self.model)

    @property
    def _task(self) -> str:
        return self.model.task.name if self.model.task else "classification"

    @torch.no_grad()
    def _source_statistics(self, clean: Tensor | None = None) -> Tensor:
        # A classifier that can do without its frozen layers is left as it is.
        has_statistics = self.backbone.norms or clean is not None
        if self.backbone.layers and not (has_statistics and self._task == "classification"):
            self._watch_frozen_batch_norms()
        if clean is None:
            if self.backbone.layers and not self.backbone.norms:
                raise ShiftplugError(
                    "vdp-plus needs the statistics of the source data, and this model has no BatchNorm to hold them; "
                    "give the option calibrate a few dozen clean images, or give without=gradients"
                )
            return self.backbone.stored()
        if len(clean) < 2:
            raise ShiftplugError("it has one image, and statistics need more")
        return self.backbone.calibrated(clean) if self.backbone.layers else look_of(clean)

    def _recorded(self) -> dict[str, Any]:
        """Images that came from memory have no name to record."""
        named = isinstance(self.options.calibrate, str | Path)
        return vars(self.options) | {"calibrate": str(self.options.calibrate) if named else None}

    def prepare(self, shape: tuple[int, int, int]) -> None:
        self.model.require_single_label("vdp-plus")
        options = self.options
        large = shape[1] * shape[2] > _MAX_WHOLE_PIXELS and self.backbone.layers
        self._view = view_size(shape, self.model) if self._dense or large else None
        self.frame_shape = shape
        name = None if self._dense else options.preset or choose_preset(shape)
        usual = PRESETS[name] if name else FOR_FRAMES
        self.preset = replace(
            usual, lr=usual.lr if options.lr is None else options.lr, window=options.window or usual.window
        )
        self.provenance["options"] = self._recorded() | {
            "preset": name,
            "lr": self.preset.lr,
            "window": self.preset.window,
        }
        self.memory = MemoryModule(Memory.empty(Prompt.blank(torch.zeros(1, *shape)).theta))

    @property
    def _dense(self) -> bool:
        return self._task != "classification"

    @property
    def view(self) -> tuple[int, int] | None:
        """None for a classifier that learns from whole frames, as that of an older state did at any size."""
        if self._dense or self._view is None:
            return self._view
        held = {domain.members.images.shape[2:] for domain in self.memory.value.domains}
        return self._view if self._view != self.frame_shape[1:] and held <= {self._view} else None

    def _views(self, frames: Tensor) -> Tensor:
        return views_of(frames, self.view) if self.view else frames

    def classify(self, images: Tensor) -> Any:
        return self._adapted(images)[0]

    def step(self, images: Tensor) -> Any:
        logits, memory = self._adapted(images)
        self.memory.value = memory.bounded(self.options.pool, partial(sample_size, preset=self.preset))
        return logits

    @torch.no_grad()
    def _adapted(self, frames: Tensor) -> tuple[Any, Memory]:
        """The logits or boxes, and the memory after this batch."""
        self._require_learned_size(frames)
        frames, memory, logits, start = frames.float(), self.memory.value, [], 0
        images = self._views(frames)
        with self.backbone.autocast_model_only():
            signatures = signatures_of(images)
            shot, changes = memory.shot.followed(images, signatures)
            for end, before in (*changes, (len(images), None)):
                if start < end:
                    adapted = self._adapted_to_frames if self._dense else self._adapted_to_images
                    answers, memory = adapted(memory, frames[start:end], images[start:end], signatures[start:end])
                    logits.append(answers)
                if before is not None:
                    memory = after_light_change(memory, images[end : end + 1], signatures[end : end + 1], before)
                    start = end
        return joined(logits), replace(memory, shot=shot)

    def _require_learned_size(self, frames: Tensor) -> None:
        """Frames of another size would begin new domains, and nothing that was loaded would be used."""
        if self.loaded_from is None or not (domains := self.memory.value.domains):
            return
        sizes = [self.frame_shape[1:]] if self.view else [domain.members.images.shape[2:] for domain in domains]
        then, now = self.loaded_from["model"]["preprocessing"]["size"], self.model.preprocessing.size
        same_scale = self.view and tuple(then or ()) == (now or ())  # frames of any size then share a domain
        if frames.shape[2:] not in sizes and not same_scale:
            height, width = sizes[0]
            raise ShiftplugError(
                f"the state was learned on images of {height} x {width}, and would not be used on these, of "
                f"{frames.shape[2]} x {frames.shape[3]}; give --size {height},{width}, or begin without the state"
            )

    def _adapted_to_images(
        self, earlier: Memory, images: Tensor, views: Tensor, signatures: Tensor
    ) -> tuple[Tensor, Memory]:
        """For a classifier. No shot changes its look within these images."""
        threshold, budget, logits = self.options.threshold, self.options.work * len(images), None
        batch = Batch.of(views, signatures, earlier)
        memory, numbers = route(earlier, batch, CLASS_TOLERANCE * threshold)

        # A change that a new class could make is a shift only if the classes are varied, so the model is asked.
        if len(batch.newcomers) and has_changed(memory, len(batch.newcomers), threshold):
            budget, logits = budget - len(images), answered(self.backbone, memory, numbers, images)
            if are_varied(memory.with_predictions(logits[batch.distinct]).predictions, logits.shape[1]):
                (memory, numbers), logits = route(earlier, batch, threshold), None

        learned = self._after_learning(memory, numbers, budget)
        if logits is None or learned is not memory:
            logits = answered(self.backbone, learned, numbers, images)
        return logits, learned.with_predictions(logits[batch.distinct])

    def _adapted_to_frames(
        self, earlier: Memory, frames: Tensor, views: Tensor, signatures: Tensor
    ) -> tuple[Any, Memory]:
        """For segmentation and detection. No count of classes tells a change of scene from a small shift."""
        batch = Batch.of(views, signatures, earlier, dense=True)
        memory, numbers = route(earlier, batch, CLASS_TOLERANCE * self.options.threshold)
        memory = self._after_learning(memory, numbers, self.options.work * len(frames))
        return answered(self.backbone, memory, numbers, frames), memory

    def _after_learning(self, memory: Memory, numbers: Tensor, budget: int) -> Memory:
        """After at most `budget` passes of work on the batch's domains. If none has work, it is `memory` itself."""
        if waiting := [domain for domain, _ in domains_of(memory, numbers) if has_work(domain)]:
            return reduce(Memory.with_progress, self._learner(memory).share_out(waiting, budget), memory)
        return memory

    def _learner(self, memory: Memory) -> Learner:
        given = self.backbone, self.reference.float(), self.options, self.preset, memory.agnostic, self.generator
        skipped_parts = () if self.view in (None, self.frame_shape[1:]) else ("pattern", "peaks")
        if self._dense:
            return DenseLearner(*given, skipped=skipped_parts, guard=FrameGuard(self._task))
        return Learner(*given, skipped=skipped_parts) if self.backbone.layers else ForwardLearner(*given)

    def build_frozen(self, *, domain: int | None = None, prompt_only: bool = False) -> nn.Module:
        """Each image under its own domain's prompt, or all under that of `domain`; with `prompt_only`, no model."""
        return frozen(
            self.model, self.memory.value.domains, domain, prompt_only, self.frame_shape if self.view else None
        )

    def frozen_examples(self, shape: tuple[int, ...]) -> list[Tensor]:
        """An image of `shape` for each domain that has a prompt, or statistics of its own."""
        like = torch.empty(0, shape[0], *(self.view if self.view and shape == self.frame_shape else shape[1:]))
        return examples([domain for domain in self.memory.value.domains if domain.fits(like)], shape)

    def without_frames(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """In that `state`, a domain that has not settled answers as it does now, until it has collected again."""
        if "memory.version" not in state:
            return state
        memory = MemoryModule(self.memory.value.without_frames(self.preset.window)).state_dict(prefix="memory.")
        return {key: value for key, value in state.items() if not key.startswith("memory.")} | memory

    def describe(self, images: Tensor) -> dict[str, Any]:
        images, memory = images.float(), self.memory.value
        with self.backbone.autocast_model_only():
            numbers = known_domains(memory, self._views(images), dense=self._dense)
            details = {
                "prompted": prompted(memory, numbers, images),
                "shifts": memory.shifts,
                "domains": len(memory.domains),
                "image_domains": [None if number == NO_DOMAIN else number for number in numbers.tolist()],
            }
            domain = max(domains_of(memory, numbers), key=lambda pair: int(pair[1].sum()), default=(None,))[0]
            if domain is None:
                return details | {"domain": None, "stage": None, "settled": False, "summary": "no domain yet"}
            phrases = [f"domain {domain.number}", *(domain.prompt.summary(images) or ["no prompt"])]
            return details | {
                "domain": domain.number,
                "stage": type(domain.stage).__name__.lower(),
                "settled": isinstance(domain.stage, Settled),
                "summary": "; ".join(phrases + ["own statistics"] * bool(len(domain.statistics))),
            }
