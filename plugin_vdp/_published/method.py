"""The method: a student's prompts learn from a teacher's, in front of a backbone. x_p = x + omega + psi."""

import copy
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plugin_vdp._published.options import SIZES, Options, Placement
from shiftplug import Method, ShiftplugError
from shiftplug.toolkit import (
    CoTTA,
    Warp,
    batch_norms,
    check_options,
    choose_preset,
    cotta_view,
    task_of,
    use_batch_statistics,
)

Corner = tuple[int, int]  # top and left


class Prompts(nn.Module):
    """Two square patches, added to the image. They start at zero, so the first prediction is the model's own.

    The agnostic patch lies `distance` pixels to the right of the specific one. Either may be absent.
    """

    def __init__(self, channels: int, size: int, distance: int, *, specific: bool, agnostic: bool) -> None:
        super().__init__()
        self.size, self.distance = size, distance
        self.specific = nn.Parameter(torch.zeros(channels, size, size)) if specific else None  # omega
        self.agnostic = nn.Parameter(torch.zeros(channels, size, size)) if agnostic else None  # psi

    def place(self, images: Tensor, placement: Placement, generator: torch.Generator | None = None) -> Corner:
        """The corner of the box around both patches."""
        height, width = images.shape[2:]
        below, beside = height - self.size, width - self.size - abs(self.distance)
        if below < 0 or beside < 0:
            raise ShiftplugError(
                f"vdp: prompts of size {self.size} at distance {self.distance} do not fit in images of "
                f"{height} x {width}; lower size or distance"
            )
        if placement == "random":
            top, left = (int(torch.randint(room + 1, (), generator=generator)) for room in (below, beside))
            return top, left
        if placement == "center":
            return below // 2, beside // 2
        return below if "bottom" in placement else 0, beside if "right" in placement else 0

    def forward(self, images: Tensor, corner: Corner) -> Tensor:
        height, width = images.shape[2:]
        top = corner[0]
        for patch, offset in ((self.specific, -self.distance), (self.agnostic, self.distance)):
            if patch is not None:
                left = corner[1] + max(offset, 0)
                images = images + F.pad(patch, (left, width - left - self.size, top, height - top - self.size))
        return images

    @torch.no_grad()
    def follow(self, student: "Prompts", ema: float) -> None:
        """The teacher's update: theta' = ema * theta' + (1 - ema) * theta."""
        for own, other in zip(self.parameters(), student.parameters(), strict=True):
            own.lerp_(other, 1 - ema)

    @torch.no_grad()
    def restore(self, chance: float, generator: torch.Generator) -> None:
        """CoTTA's stochastic restoration. Nothing else bounds the prompts on a long stream."""
        for patch in self.parameters():
            patch.masked_fill_((torch.rand(patch.shape, generator=generator) < chance).to(patch.device), 0)


class FixedPrompts(nn.Module):
    """The prompts at one place. A corner moves inwards for an image that is too small for it."""

    def __init__(self, prompts: Prompts, place: Corner | Placement) -> None:
        super().__init__()
        self.prompts, self.place = prompts, place

    def forward(self, images: Tensor) -> Tensor:
        if isinstance(self.place, str):
            return self.prompts(images, self.prompts.place(images, self.place))
        top, left = map(min, self.place, self.prompts.place(images, "bottom-right"))
        return self.prompts(images, (top, left))


class Homeostasis(nn.Module):
    """The term that holds back those values of the tensor `theta` that mattered in past domains."""

    Lambda: Tensor  # the importance of each parameter, summed over past domains
    theta_star: Tensor  # theta at the last batch of the previous domain
    eta: Tensor  # each parameter's part in the fall in the loss, in this domain
    last_step: Tensor

    def __init__(self, theta: Tensor, *, alpha: float, xi: float, delta: Literal["domain", "step"]) -> None:
        super().__init__()
        self.alpha, self.xi, self.delta = alpha, xi, delta
        self.register_buffer("theta_star", theta.detach().clone())
        for name in ("Lambda", "eta", "last_step"):
            self.register_buffer(name, torch.zeros_like(theta))

    def penalty(self, theta: Tensor) -> Tensor:
        """L(psi) = alpha * sum(Lambda * (theta - theta*)^2)"""
        return self.alpha * (self.Lambda * (theta - self.theta_star).square()).sum()

    @torch.no_grad()
    def record(self, gradient: Tensor, step: Tensor) -> None:
        """eta = -(integral of g . d theta), one step at a time. `gradient` leaves out the penalty's."""
        self.eta -= gradient * step
        self.last_step.copy_(step)

    @torch.no_grad()
    def consolidate(self, theta: Tensor) -> None:
        """A domain has ended: Lambda += eta / (delta^2 + xi)."""
        delta = theta - self.theta_star if self.delta == "domain" else self.last_step
        self.Lambda += self.eta.clamp(min=0) / (delta.square() + self.xi)  # below 0 it would be a reward
        self.theta_star.copy_(theta)
        self.eta.zero_()


class ShiftDetector(nn.Module):
    """A domain ends when |Conf_t+1 - Conf_t| > S, where Conf is a batch's mean top probability."""

    confidence: Tensor  # of the last batch; 0, which no batch can have, before the first
    shifts: Tensor  # how many so far

    def __init__(self, threshold: float) -> None:
        super().__init__()
        self.threshold = threshold
        self.register_buffer("confidence", torch.tensor(0.0))
        self.register_buffer("shifts", torch.tensor(0))

    @torch.no_grad()
    def forward(self, logits: Tensor) -> bool:
        """Whether this batch is the first of a new domain."""
        confidence = logits.softmax(dim=1).amax(dim=1).mean()
        shifted = bool((self.confidence > 0) & ((confidence - self.confidence).abs() > self.threshold))
        self.confidence.copy_(confidence)
        self.shifts += shifted
        return shifted


def _add_noise(images: Tensor, generator: torch.Generator) -> tuple[Tensor, Warp]:
    noise = torch.empty_like(images, dtype=torch.float32, device="cpu").normal_(generator=generator)
    return images + 0.02 * noise.to(images), Warp.identity()


AUGMENTATIONS: dict[str, Callable[[Tensor, torch.Generator], tuple[Tensor, Warp]]] = {
    "cotta": cotta_view,
    "flip": lambda images, generator: (images.flip(3), Warp.mirror()),
    "noise": _add_noise,
}


class Prompting(nn.Module):
    """The student's and the teacher's prompts, and how they learn."""

    def make_prompts(self, options: Options, shape: tuple[int, int, int]) -> dict[str, Any]:
        """Gives the options that the `shape` has settled."""
        preset = options.preset or choose_preset(shape)
        size = options.size or min(SIZES[preset], *shape[1:])
        self.options, self.shape = options, shape
        self.student = Prompts(shape[0], size, options.distance, specific=options.specific, agnostic=options.agnostic)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.detector = ShiftDetector(options.threshold)
        if (psi := self.student.agnostic) is not None:
            self.homeostasis = Homeostasis(psi, alpha=options.alpha, xi=options.xi, delta=options.delta)
        if prompts := list(self.student.parameters()):
            optimizer = torch.optim.Adam if options.optimizer == "adam" else partial(torch.optim.SGD, momentum=0.9)
            self.optimizer = optimizer(prompts, options.lr)
        return {"preset": preset, "size": size}

    def _predictor(self) -> Prompts:
        return self.teacher if self.options.predictor == "teacher" else self.student

    def prompted(self, images: Tensor, generator: torch.Generator) -> Tensor:
        prompts = self._predictor()
        return prompts(images, prompts.place(images, self.options.placement, generator))

    def fixed(self, generator: torch.Generator) -> FixedPrompts:
        prompts, placement = self._predictor(), self.options.placement
        corner = prompts.place(torch.empty(0, *self.shape), placement, generator)
        return FixedPrompts(prompts, corner if placement == "random" else placement)

    def learn(self, logits: Tensor, generator: torch.Generator) -> None:
        """From the gradient that the loss has left on the student's prompts. `logits` are the batch's prediction."""
        if not all(p.grad is not None and p.grad.isfinite().all() for p in self.student.parameters()):
            raise ShiftplugError("vdp: the prompts' gradient is absent or not finite; nothing was learned")
        self._descend(shifted=self.detector(logits))
        self.teacher.follow(self.student, self.options.ema)
        self.student.restore(self.options.restore, generator)

    def _descend(self, shifted: bool) -> None:
        """Step both prompts. Equation 6: the domain-agnostic one, psi, also pays the homeostatic term."""
        psi = self.student.agnostic
        if psi is None or psi.grad is None:
            self.optimizer.step()
            return
        if shifted:
            self.homeostasis.consolidate(psi)
        gradient, before = psi.grad.clone(), psi.detach().clone()
        self.homeostasis.penalty(psi).backward()
        self.optimizer.step()
        self.homeostasis.record(gradient, psi - before)


class VDP(Method, Prompting, seed_globals=False, tasks=("classification", "segmentation")):
    """Visual Domain Prompt (Gan et al., "Decorate the Newcomers", AAAI 2023): two patches learned on the image.

    Calling it on a batch returns the model's kind of logits, then adapts. It is `shiftplug.adapt("vdp", model)`.

    Args:
        model: Takes float images (N, C, H, W) on the [0, 1] scale, and returns logits (N, classes) or a map of them.
            It is copied.
        seed: The same seed and batches give the same logits.
        **options: Those that `shiftplug plugins` lists for `vdp`. Any other is refused, with the valid names.

    Example:
        >>> method = VDP(model, size=2)
        >>> method(images).shape, method.student.specific.shape
        (torch.Size([12, 3]), torch.Size([3, 2, 2]))
    """

    def __new__(cls, model: Any = None, *, seed: int = 0, **options: Any) -> Any:  # `copy` gives no arguments
        return VDPOnCoTTA(model, seed=seed, **options) if options.get("update") == "model" else super().__new__(cls)

    def __init__(self, model: nn.Module, *, seed: int = 0, **options: Any) -> None:
        self.options = check_options(Options, options)
        super().__init__(model, seed=seed)
        self.provenance |= {"method": "vdp", "options": asdict(self.options)}
        self.model.require_gradients("vdp", instead="vdp-plus or source")
        if self.options.statistics == "batch":
            self.model.warn_of_hidden_batch_norm()
            use_batch_statistics(self.model)

    def prepare(self, shape: tuple[int, int, int]) -> None:
        self.model.require_single_label("vdp")
        self.provenance["options"] |= self.make_prompts(self.options, shape)

    def classify(self, images: Tensor) -> Tensor:
        return self.model(self.prompted(images, self.generator))

    def describe(self, images: Tensor) -> dict[str, Any]:
        return {"prompted": self.prompted(images, self.generator), "shifts": int(self.detector.shifts)}

    def build_frozen(self, *, prompt_only: bool = False) -> nn.Module:
        """The prompts, where the next batch would have them; with `prompt_only`, no model."""
        fixed = self.fixed(self.generator)
        if prompt_only and self.options.statistics == "batch" and batch_norms(self.model):
            raise ShiftplugError(
                "vdp learned its prompts with the batch's BatchNorm statistics, which a filter cannot hold; freeze "
                "the model too, without prompt_only (--prompt-only), or adapt with the option statistics=stored"
            )
        return fixed if prompt_only else nn.Sequential(fixed, self.model)

    def step(self, images: Tensor) -> Tensor:
        options = self.options
        if not (options.specific or options.agnostic):
            return self.classify(images)

        # Equation 5: L = -sum_C f_teacher(h(x_p)) log f_student(x_p)
        corner = self.student.place(images, options.placement, self.generator)
        prompted = self.teacher(images, corner)
        # The pass that predicts is first, since `freeze` keeps the statistics of that one.
        teacher = self.model(prompted) if options.predictor == "teacher" else None
        student = self.model(self.student(images, corner))
        loss, logits = F.cross_entropy(student, self._target(prompted)), student if teacher is None else teacher

        self.optimizer.zero_grad()
        if loss.requires_grad:  # it does not if the model detaches its input
            loss.backward()
        self.learn(logits, self.generator)
        return logits

    def _target(self, prompted: Tensor) -> Tensor:
        """f_teacher(h(x_p)). A map is moved back onto the image, and pixels that h pushed out of it have no weight."""
        augmented, warp = AUGMENTATIONS[self.options.augment](prompted, self.generator)
        logits = self.model(augmented)
        logits, seen = task_of(self, logits).warped(logits, warp.inverse(), prompted.shape[2:])
        return logits.softmax(dim=1).mul_((seen / seen.float().mean()).unsqueeze(1))


class VDPOnCoTTA(CoTTA, seed_globals=False, tasks=("classification", "segmentation")):
    """`update=model`: CoTTA's student and teacher each have their prompts, and its loss trains weights and prompts."""

    def __init__(self, model: nn.Module, *, seed: int = 0, **options: Any) -> None:
        self.prompt_options = check_options(Options, options)
        super().__init__(model, seed=seed)
        self.provenance |= {"method": "vdp", "options": asdict(self.prompt_options)}

    def prepare(self, shape: tuple[int, int, int]) -> None:
        own = dict(self.provenance)
        super().prepare(shape)  # which records cotta's options
        self.provenance, self.prompts = own, Prompting()
        self.provenance["options"] |= self.prompts.make_prompts(self.prompt_options, shape)

    def classify(self, images: Tensor) -> Tensor:
        return super().classify(self.prompts.prompted(images, self._prompt_generator()))

    def describe(self, images: Tensor) -> dict[str, Any]:
        prompted = self.prompts.prompted(images, self._prompt_generator())
        return {"prompted": prompted, "shifts": int(self.prompts.detector.shifts)}

    def build_frozen(self) -> nn.Module:
        return nn.Sequential(self.prompts.fixed(self._prompt_generator()), self.teacher)

    def step(self, images: Tensor) -> Tensor:
        prompts, options, generator = self.prompts, self.prompt_options, self._prompt_generator()
        corner = prompts.student.place(images, options.placement, generator)
        target = super().classify(prompts.teacher(images, corner))
        self.zero_grad()
        self.backward(self.loss(self.model(prompts.student(images, corner)), target))
        if options.specific or options.agnostic:
            prompts.learn(target, generator)
        self.apply_gradients()
        return target

    def _prompt_generator(self) -> torch.Generator:
        """Apart from CoTTA's, so that an ablation's rows have the augmentations and restorations that `cotta` has."""
        return torch.Generator().manual_seed(self.generator.initial_seed() ^ 1)
