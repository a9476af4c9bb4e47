"""EATA (Niu et al., ICML 2022): entropy on reliable and non-redundant images, with a Fisher term against forgetting."""

from pathlib import Path
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from shiftplug._adaptation.baselines.gradient_method import GradientMethod
from shiftplug._adaptation.baselines.options import EATAOptions, ETAOptions, RDumbOptions
from shiftplug._models.outputs import OutputForm
from shiftplug._models.tasks import CLASSIFICATION, entropy

OptionsT = TypeVar("OptionsT", bound=ETAOptions)

_AVERAGE_MOMENTUM = 0.9
_FISHER_BATCH = 64
_SIMILARITIES = {10: 0.4, 100: 0.1, 1000: 0.05}  # the published ones, by the number of classes


class ETA(GradientMethod[OptionsT], seed_globals=False):
    """The paper's method without its Fisher term."""

    average: Tensor | None  # the moving average of the predictions that were learned from

    def defaults(self, preset: str) -> dict[str, Any]:
        # A one-hot prediction's similarity to a uniform average is 1 / sqrt(classes). Below that, none is chosen.
        return super().defaults(preset) | {"similarity": _SIMILARITIES.get(self.classes, 1.3 / self.classes**0.5)}

    def prepare(self, shape: tuple[int, int, int]) -> None:
        super().prepare(shape)
        self.keep_source_weights()
        self.register_buffer("average", None)

    def penalty(self) -> Tensor | float:
        return 0.0

    def step(self, images: Tensor) -> Tensor:
        logits = self.model(images)
        entropies, probabilities = entropy(logits), logits.detach().softmax(dim=1)
        margin = self.options.entropy_margin * self.max_entropy
        chosen = entropies < margin  # Eq. 3
        if self.average is not None:  # Eq. 5
            chosen &= F.cosine_similarity(probabilities, self.average[None]) < cast(float, self.options.similarity)
        if chosen.any():
            importance = (margin - entropies.detach()).exp()
            self.descend((importance * entropies)[chosen].mean() + self.penalty())
            mean = probabilities[chosen].mean(dim=0).to(self.weights[0])
            self.average = mean if self.average is None else self.average.lerp(mean, 1 - _AVERAGE_MOMENTUM)  # Eq. 4
        return logits


class EATA(ETA[EATAOptions], seed_globals=False):
    options_type = EATAOptions
    fisher: Tensor  # for each trained weight, in one row

    def __init__(self, model: nn.Module, *, seed: int = 0, **options: Any) -> None:
        super().__init__(model, seed=seed, **options)
        if self.given.calibrate is None:
            self.register_constant("fisher", self._zero_fisher)
        else:
            self.register_calibration("fisher", self.given.calibrate, self.given.fisher_images, self._measure_fisher)

    def defaults(self, preset: str) -> dict[str, Any]:
        return super().defaults(preset) | {"fisher_weight": 1.0 if preset == "cifar" else 2000.0}

    def prepare(self, shape: tuple[int, int, int]) -> None:
        super().prepare(shape)
        path = self.given.calibrate  # images that came from memory have no name to record
        self.provenance["options"]["calibrate"] = str(path) if isinstance(path, str | Path) else None
        if not self.fisher.any():
            self.provenance["variant"] = "without calibrate"

    def penalty(self) -> Tensor:
        """Eq. 8."""
        moved = parameters_to_vector(self.weights) - parameters_to_vector(self.source)
        return cast(float, self.options.fisher_weight) * (self.fisher * moved.square()).sum()

    def _zero_fisher(self) -> Tensor:
        return torch.zeros_like(parameters_to_vector(self.trainable(self.model)), dtype=torch.float32)

    def _measure_fisher(self, clean: Tensor) -> Tensor:
        """Eq. 9: the mean squared gradient of the loss on the model's own labels. As in the authors' code, by batch."""
        weights, fisher = self.trainable(self.model), self._zero_fisher()
        found = None if self.model.output_form else self.model.find_task_and_form(clean[:2].to(weights[0]))
        task, form = found or (CLASSIFICATION, OutputForm())
        if task != CLASSIFICATION:  # the first batch refuses it
            return fisher
        for images in (batches := clean.split(_FISHER_BATCH)):
            logits = form.to_logits(self.model(images.to(weights[0])))
            loss = F.cross_entropy(logits, logits.argmax(dim=1))
            gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
            fisher += parameters_to_vector(gradients).float().square()
        return fisher / len(batches)


class RDumb(ETA[RDumbOptions], seed_globals=False):
    """Press, Schneider, Kümmerer and Bethge, NeurIPS 2023: ETA, with a reset at fixed intervals."""

    options_type = RDumbOptions

    def step(self, images: Tensor) -> Tensor:
        logits = super().step(images)
        if (self.batches + 1) % self.options.reset_every == 0:
            self.recover()
            self.average = None
        return logits
