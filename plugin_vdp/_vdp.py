"""The method: a student's prompts learn from a teacher's, in front of one frozen backbone."""

import copy
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plugin_vdp._homeostasis import Homeostasis
from plugin_vdp._options import SIZES, Options
from plugin_vdp._prompts import Prompts
from plugin_vdp._shift import ShiftDetector
from shiftplug import Method, ShiftplugError
from shiftplug.toolkit import check_options, choose_preset, cotta_augment, use_batch_statistics

AUGMENTATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "cotta": cotta_augment,
    "flip": lambda images: images.flip(3),
    "noise": lambda images: images + 0.02 * torch.randn_like(images, dtype=torch.float32).to(images),
}


class VDP(Method):
    """Visual Domain Prompt. `shiftplug plugins` lists the options."""

    def __init__(self, model: nn.Module, *, seed: int = 0, **options: Any) -> None:
        checked = check_options(Options, options)
        super().__init__(model, seed=seed)
        self.options = checked
        self.provenance |= {"method": "vdp", "options": asdict(checked)}
        if checked.statistics == "batch":
            use_batch_statistics(self.model)

    def prepare(self, shape: tuple[int, int, int]) -> None:
        o = self.options
        preset = o.preset or choose_preset(shape)
        size = o.size or min(SIZES[preset], *shape[1:])
        self.provenance["options"] |= {"preset": preset, "size": size}

        self.student = Prompts(shape[0], size, o.distance, specific=o.specific, agnostic=o.agnostic)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)
        self.detector = ShiftDetector(o.threshold)
        if self.student.agnostic is not None:
            self.homeostasis = Homeostasis(self.student.agnostic, alpha=o.alpha, xi=o.xi, delta=o.delta)
        if prompts := list(self.student.parameters()):
            adam = o.optimizer == "adam"
            self.optimizer = torch.optim.Adam(prompts, o.lr) if adam else torch.optim.SGD(prompts, o.lr, 0.9)

    def classify(self, images: Tensor) -> Tensor:
        return self.model(self._prompted(images))

    def describe(self, images: Tensor) -> dict[str, Any]:
        return {"prompted": self._prompted(images), "shifts": int(self.detector.shifts)}

    def _prompted(self, images: Tensor) -> Tensor:
        prompts = self.teacher if self.options.predictor == "teacher" else self.student
        return prompts(images, prompts.place(images, self.options.placement))

    def step(self, images: Tensor) -> Tensor:
        o = self.options
        if not (o.specific or o.agnostic):
            return self.classify(images)

        # Equation 5: L = -sum_C f_teacher(h(x_p)) log f_student(x_p)
        corner = self.student.place(images, o.placement)
        taught = self.teacher(images, corner)
        target = self.model(AUGMENTATIONS[o.augment](taught)).softmax(dim=1)
        student = self.model(self.student(images, corner))
        loss = F.cross_entropy(student, target)
        logits = self.model(taught) if o.predictor == "teacher" else student

        self.optimizer.zero_grad()
        if loss.requires_grad:  # it does not if the model detaches its input
            loss.backward()
        if not all(p.grad is not None and p.grad.isfinite().all() for p in self.student.parameters()):
            raise ShiftplugError("vdp: the prompts' gradient is absent or not finite; nothing was learned")
        self._descend(shifted=self.detector(logits))
        self.teacher.follow(self.student, o.ema)
        self.student.restore(o.restore)
        return logits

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
