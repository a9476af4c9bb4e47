"""The method: give each image to a domain, learn within a budget, and predict under the domain's correction."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from plugin_vdp._plus.correction import Correction, prompt_each, run_each
from plugin_vdp._plus.frozen import frozen
from plugin_vdp._plus.layers import Layers, side_by_side, statistics_of
from plugin_vdp._plus.learning import Learner
from plugin_vdp._plus.memory import CLEAN, Domain, Memory
from plugin_vdp._plus.options import FOR_FRAMES, PRESETS, Options
from plugin_vdp._plus.rounds import Round
from plugin_vdp._plus.scores import Scorer
from plugin_vdp._plus.state import Memories, Shape, as_tensors
from shiftplug import Method, ShiftplugError
from shiftplug.toolkit import (
    Domains,
    check_options,
    choose_preset,
    crop_size,
    image_statistics,
    middle_crop,
    thaw_batch_norms,
    without_autocast,
)

_CALIBRATION_IMAGES = 64
_SHAPES_WITH_IMAGES = 4  # the latest image shapes, which may go on learning; this bounds the memory
_CPU_CHUNK, _GPU_CHUNK = 2**20, 2**24  # input values in one pass. On a CPU, a few large images are faster than many


class VDPPlus(Method, seed_globals=False, tasks=("classification", "segmentation", "detection")):
    """A visual prompt that repairs and adjusts the image, in front of a frozen model. It is ours, not the paper's.

    Calling it on a batch adapts to it, and predicts as the model does. It is `shiftplug.adapt("vdp-plus", model)`.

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

    reference: Tensor  # the means and variances of the source data: in the layers, or else of its image statistics
    clean: Tensor  # the image statistics of each image of `calibrate`

    def __init__(self, model: nn.Module, *, seed: int = 0, **options: Any) -> None:
        self.options = checked = check_options(Options, options)
        super().__init__(model, seed=seed)
        self.layers = Layers(self.model, black_box=self.model.opaque or checked.without == "gradients")
        self.provenance |= {"method": "vdp-plus", "options": self._recorded()}
        if checked.calibrate is None:
            self.register_constant("reference", self._source_statistics)
        elif self.register_calibration("reference", checked.calibrate, _CALIBRATION_IMAGES, self._source_statistics):
            self.register_calibration("clean", checked.calibrate, _CALIBRATION_IMAGES, self._clean_statistics)
        if not hasattr(self, "clean"):
            self.register_constant("clean", partial(torch.empty, 0))
        if self.layers.watched and self.reference.shape[-1] not in (0, sum(self.layers.widths)):  # as it was saved
            self._watch_frozen_batch_norms()

    def _watch_frozen_batch_norms(self) -> None:
        thaw_batch_norms(self.model)
        self.layers = Layers(self.model)

    @property
    def _task(self) -> str:
        return self.model.task.name if self.model.task else "classification"

    @torch.no_grad()
    def _source_statistics(self, clean: Tensor | None = None) -> Tensor:
        # A classifier that can do without its frozen layers is left as it is.
        if self.layers.watched and not ((self.layers.norms or clean is not None) and self._task == "classification"):
            self._watch_frozen_batch_norms()
        if clean is None:
            if self.layers.watched and not self.layers.norms:
                raise ShiftplugError(
                    "vdp-plus needs the statistics of the source data, and this model has no BatchNorm to hold them; "
                    "give the option calibrate a few dozen clean images, or give without=gradients"
                )
            return self.layers.stored() if self.layers.norms else torch.empty(2, 0)
        if len(clean) < 2:
            raise ShiftplugError("it has one image, and statistics need more")
        if not self.layers.watched:
            return torch.stack(torch.var_mean(image_statistics(clean.float()), 0, correction=0)[::-1])
        total = [torch.zeros(2, width, device=self.model.mean.device) for width in self.layers.widths]
        for chunk in clean.split(_chunk_size(clean)):
            with self.layers.measuring() as found:
                self.model(chunk.to(self.model.mean))
            for index, moments in found.items():
                total[index] += side_by_side({index: moments}, len(chunk)).sum(0)
        return statistics_of(torch.cat(total, dim=1) / len(clean))

    def _clean_statistics(self, clean: Tensor) -> Tensor:
        return image_statistics(middle_crop(clean, self._crop_for(clean.shape[1:]) or clean.shape[2:]).float())

    def _recorded(self) -> dict[str, Any]:
        """Images that came from memory have no name to record."""
        named = isinstance(self.options.calibrate, str | Path)
        return vars(self.options) | {"calibrate": str(self.options.calibrate) if named else None}

    def prepare(self, shape: tuple[int, int, int]) -> None:
        self.model.require_single_label("vdp-plus")
        options, dense = self.options, self._task != "classification"
        self.frame_shape, self._crop = shape, self._crop_for(shape)
        name = None if dense else options.preset or choose_preset(shape)
        preset = PRESETS[name] if name else FOR_FRAMES
        # The border of a map is predicted too. A pattern that is found in a crop does not fit the whole frame.
        without = (
            [options.without or ""] + ["frame"] * dense + ["pattern", "peaks"] * (self._crop not in (None, shape[1:]))
        )
        # Most detectors hold the statistics of their pretraining, and steps towards those do not help.
        can_fit = self._task == "classification" or (self._task == "segmentation" and bool(self.layers.watched))
        self.settings = replace(
            preset,
            lr=preset.lr if options.lr is None else options.lr,
            window=options.window or preset.window,
            steps=options.steps if can_fit else 0,
            without=frozenset(without),
        )
        chosen = {"preset": name, "lr": self.settings.lr, "window": self.settings.window}
        self.provenance["options"] = self._recorded() | chosen
        self.memory = Memories(self.model)

    @torch.no_grad()
    def _crop_for(self, shape: Shape) -> Shape | None:
        """The size of the middle of a frame, which domains are found and learned on. None if images are left whole."""
        dense, whole = self._task != "classification", (shape[1], shape[2])
        if (crop := crop_size(whole, dense)) != whole and (dense or self.layers.watched):
            with suppress(Exception):  # a model that takes one size fails in any way on another
                self.model(self.model.mean.new_zeros(1, shape[0], *crop))
                return crop
        return whole if dense else None

    @property
    def crop(self) -> Shape | None:
        """A classifier's older state was learned on whole frames at any size, and goes on with them."""
        return self._crop if {shape[1:] for shape in self.memory.by_shape} <= {self._crop} else None

    @property
    def domains(self) -> Domains | None:
        """The detector of shifts that saw the latest batch."""
        memories = [*self.memory.by_shape.values()] if hasattr(self, "memory") else []
        return memories[-1].detector if memories else None

    def classify(self, images: Tensor) -> Any:
        return self._adapted(images)[0]

    def step(self, images: Tensor) -> Any:
        output, shape, memory = self._adapted(images)
        others = [each for each in self.memory.by_shape.items() if each[0] != shape]
        if len(others) >= _SHAPES_WITH_IMAGES:
            others[-_SHAPES_WITH_IMAGES] = (idle := others[-_SHAPES_WITH_IMAGES])[0], idle[1].without_frames()
        self.memory.by_shape = dict([*others, (shape, memory.pruned())][-self.options.pool :])
        return output

    @torch.no_grad()
    def _adapted(self, frames: Tensor) -> tuple[Any, Shape, Memory]:
        """The logits or boxes; and the memory after this batch, with the shape that it is for."""
        self._require_learned_size(frames)
        shape, memory, numbers = self._observed(frames)
        with without_autocast(frames.device):
            memory = self._after_learning(memory, numbers, self.options.work * len(frames), frames.device)
        return self._predict(frames, numbers, memory), shape, memory

    def _predict(self, frames: Tensor, numbers: Tensor, memory: Memory) -> Any:
        size = _chunk_size(frames)
        chunks = zip(frames.to(self.model.mean).split(size), numbers.split(size), strict=True)
        outputs = [run_each(self.model, *chunk, memory.corrections) for chunk in chunks]
        if len(outputs) == 1:
            return outputs[0]
        return torch.cat(outputs) if isinstance(outputs[0], Tensor) else [each for part in outputs for each in part]

    def _observed(self, frames: Tensor) -> tuple[Shape, Memory, Tensor]:
        images = middle_crop(frames, self.crop or frames.shape[2:]).float()
        shape, memories = tuple(images.shape[1:]), self.memory.by_shape
        if (memory := memories.get(shape)) is None:
            fits = len(self.clean) and self.clean.shape[1] == image_statistics(images[:1]).shape[1]
            memory = Memory(Domains.known({CLEAN: self.clean}) if fits else Domains.empty())
        if len(memories.keys() | {shape}) > 1:  # no two domains have one number
            created = max(each.detector.created for each in memories.values())
            memory = replace(memory, detector=replace(memory.detector, created=created))
        return shape, *memory.observe(images, self.options.threshold, self.options.pool)

    def _after_learning(self, memory: Memory, numbers: Tensor, budget: int, device: torch.device) -> Memory:
        """After at most `budget` passes of work on the batch's domains. Those that have had the least come first."""
        if not memory.images:
            return memory
        piece = min(budget, _chunk_size(next(iter(memory.images.values()))[None].to(device)))
        present = {each: memory.due(each, self.settings.window, piece) for each in sorted({*numbers.tolist()} - {-1})}
        for number, domain in sorted(present.items(), key=lambda pair: pair[1].round.position if pair[1].round else 0):
            if (work := domain.round) is not None:
                if work.next_cost > self.options.work * len(numbers):  # batches have become smaller
                    work = Round(work.serials, work.earlier, piece)
                start = partial(self._work, memory, number, domain, work, device)
                rest, correction, budget = work.advanced(start, domain.correction, budget)
                memory = memory.with_domain(number, replace(domain, correction=correction, round=rest))
        return memory

    def _work(
        self, memory: Memory, number: int, domain: Domain, work: Round, device: torch.device
    ) -> Iterator[int | Correction]:
        images = torch.stack([memory.images[serial].to(device) for serial in work.serials])
        learner = Learner(Scorer(self.model, self.layers, self.reference, self._task), self.settings, work.piece)
        generator = torch.Generator().manual_seed(hash((self.seed, number, domain.latest)) % 2**63)
        return learner.round(images, work.earlier, generator, fit=domain.seen >= self.settings.window)

    def _require_learned_size(self, frames: Tensor) -> None:
        """Frames of another size would begin new domains, and nothing that was loaded would be used."""
        if self.loaded_from is None or not self.memory.by_shape:
            return
        sizes = [self.frame_shape[1:]] if self.crop else [shape[1:] for shape in reversed(self.memory.by_shape)]
        then, now = self.loaded_from["model"]["preprocessing"]["size"], self.model.preprocessing.size
        same_scale = self.crop and tuple(then or ()) == (now or ())  # frames of any size then share a domain
        if frames.shape[2:] not in sizes and not same_scale:
            height, width = sizes[0]
            raise ShiftplugError(
                f"the state was learned on images of {height} x {width}, and would not be used on these, of "
                f"{frames.shape[2]} x {frames.shape[3]}; give --size {height},{width}, or begin without the state"
            )

    def build_frozen(self, *, domain: int | None = None, prompt_only: bool = False) -> nn.Module:
        """Each image under its own domain's correction, or all under that of `domain`; with `prompt_only`, no model."""
        memories = {shape: (each.detector, each.corrections) for shape, each in self.memory.by_shape.items()}
        frame_shape = self.frame_shape if self.crop else None
        return frozen(self.model, memories, domain=domain, prompt_only=prompt_only, frame_shape=frame_shape)

    def without_frames(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        if "memory.version" not in state:
            return state
        memories = as_tensors({shape: each.without_frames() for shape, each in self.memory.by_shape.items()}, "memory.")
        return {key: value for key, value in state.items() if not key.startswith("memory.")} | memories

    def describe(self, images: Tensor) -> dict[str, Any]:
        shape, memory, numbers = self._observed(images)
        known = self.memory.by_shape[shape].domains if shape in self.memory.by_shape else {}
        found = [number if number in known else None for number in numbers.tolist()]
        detectors = [each.detector for each in self.memory.by_shape.values()]
        details = {
            "prompted": prompt_each(images.float(), numbers, memory.corrections),
            "shifts": sum(detector.shifts for detector in detectors),
            "domains": sum(number != CLEAN for detector in detectors for number in detector.numbers),
            "image_domains": found,
        }
        if not (counts := Counter(number for number in found if number is not None)):
            return details | {"domain": None, "stage": None, "settled": False, "summary": "no domain yet"}
        domain = known[number := counts.most_common(1)[0][0]]
        settled = domain.settled or number == CLEAN
        phrases = [
            f"domain {number}",
            "like the clean images" if number == CLEAN else domain.correction.prompt.summary(),
        ]
        return details | {
            "domain": number,
            "stage": "settled" if settled else "learning" if domain.round else "collecting",
            "settled": settled,
            "summary": "; ".join(phrases + ["own statistics"] * bool(domain.correction.tensors)),
        }


def _chunk_size(images: Tensor) -> int:
    return max((_CPU_CHUNK if images.is_cpu else _GPU_CHUNK) // images[0].numel(), 1)
