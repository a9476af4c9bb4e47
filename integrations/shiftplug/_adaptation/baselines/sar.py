"""SAR (Niu et al., ICLR 2023): sharpness-aware minimisation of reliable entropy, and a reset if it collapses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shiftplug._adaptation.baselines.gradient_method import GradientMethod, lower_norm_parameters
from shiftplug._adaptation.baselines.options import SAROptions
from shiftplug._models.tasks import entropy

_AVERAGE_MOMENTUM = 0.9


class SAR(GradientMethod[SAROptions], seed_globals=False):
    options_type = SAROptions
    nesterov = False
    average_loss: Tensor | None

    def trainable(self, model: nn.Module) -> list[nn.Parameter]:
        return lower_norm_parameters(model)

    def defaults(self, preset: str) -> dict[str, Any]:
        is_transformer = any("Attention" in type(layer).__name__ for layer in self.model.modules())
        return {"optimizer": "sgd", "lr": 1e-3 if preset == "cifar" or is_transformer else 2.5e-4}

    def prepare(self, shape: tuple[int, int, int]) -> None:
        super().prepare(shape)
        self.keep_source_weights()
        self.register_buffer("average_loss", None)

    def step(self, images: Tensor) -> Tensor:
        logits, margin = self.model(images), self.options.entropy_margin * self.max_entropy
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
