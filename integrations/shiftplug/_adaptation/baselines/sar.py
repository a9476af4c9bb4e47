"""SAR (Niu et al., ICLR 2023): sharpness-aware minimisation of reliable entropy, and a reset if it collapses."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from annotated_types import Ge
from torch import Tensor, nn

from shiftplug._adaptation.baselines.gradient_method import (
    SelectiveMethod,
    entropy,
    lower_norm_parameters,
    share_of_entropy,
)
from shiftplug._adaptation.baselines.options import SelectiveOptions

_AVERAGE_MOMENTUM = 0.9


@dataclass(frozen=True, kw_only=True)
class Options(SelectiveOptions):
    radius: Annotated[float, Ge(0), "How far uphill the gradient is taken: the paper's rho"] = 0.05
    reset_below: Annotated[float, Ge(0), "The average loss below which it goes back to the source's weights"] = 0.2


QUICK_OPTIONS = {"reset_below": 0.0}


class SAR(SelectiveMethod[Options], seed_globals=False):
    options_type = Options
    nesterov = False
    average_loss: Tensor | None

    def trainable(self, model: nn.Module) -> list[nn.Parameter]:
        return lower_norm_parameters(model)

    def defaults(self, preset: str) -> dict[str, Any]:
        is_transformer = any("Attention" in type(layer).__name__ for layer in self.model.modules())
        return {"optimizer": "sgd", "lr": 1e-3 if preset == "cifar" or is_transformer else 2.5e-4}

    def prepare(self, shape: tuple[int, int, int]) -> None:
        super().prepare(shape)
        self.register_buffer("average_loss", None)

    def step(self, images: Tensor) -> Tensor:
        logits, margin = self.model(images), share_of_entropy(self.options.entropy_margin, self.classes)
        entropies = entropy(logits)
        reliable = entropies < margin  # Eq. 2
        if not reliable.any():
            return logits
        with self._uphill(entropies[reliable].mean()):
            entropies = entropy(self.model(images))
            reliable = reliable & (entropies < margin)
            if not reliable.any():
                return logits
            self.backward(loss := entropies[reliable].mean())
        self.apply_gradients()

        loss, average = loss.detach().to(self.weights[0]), self.average_loss
        self.average_loss = loss if average is None else average.lerp(loss, 1 - _AVERAGE_MOMENTUM)
        if self.average_loss < self.options.reset_below:
            self.recover()
            self.average_loss = None
        return logits

    @contextmanager
    def _uphill(self, loss: Tensor) -> Iterator[None]:
        """Eq. 4: within the block, the weights have moved by `radius` along the gradient of `loss`."""
        norm, before = self.backward(loss), [weight.detach().clone() for weight in self.weights]
        with torch.no_grad():
            for weight in self.weights:
                if weight.grad is not None:
                    weight.addcmul_(weight.grad, self.options.radius / (norm + 1e-12))
        self.optimizer.zero_grad()
        try:
            yield
        finally:
            with torch.no_grad():
                torch._foreach_copy_(self.weights, before)
