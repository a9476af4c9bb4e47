"""What the baselines that train the model share: their presets, their optimizer, and a safe step."""

from typing import Any

import torch
from torch import Tensor, nn

from shiftplug._errors import ShiftplugError
from shiftplug._method import Method
from shiftplug.toolkit import choose_preset, norm_parameters, use_batch_statistics


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """-sum_C softmax(target) log softmax(logits), for each image. The gradient reaches both."""
    return -(target.softmax(dim=1) * logits.log_softmax(dim=1)).sum(dim=1)


def symmetric_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return (cross_entropy(logits, target) + cross_entropy(target, logits)) / 2


class Learner(Method):
    """Uses batch statistics, and trains the norm layers' affine weights unless `trainable` is overridden."""

    def __init__(self, model: nn.Module, *, seed: int = 0, **options: Any) -> None:
        super().__init__(model, seed=seed)
        self.given = options
        use_batch_statistics(self.model)
        if not self.trainable(self.model):
            raise ShiftplugError(
                f"{type(self).__name__} has nothing to train: it needs BatchNorm, LayerNorm or GroupNorm layers "
                "with affine weights, and this model has none; use source or vdp"
            )
        for parameter in self.trainable(self.model):
            parameter.requires_grad_()

    def trainable(self, model: nn.Module) -> list[nn.Parameter]:
        return norm_parameters(model)

    def defaults(self, preset: str) -> dict[str, Any]:
        """The value of each option that is left to the preset."""
        return {"optimizer": "adam", "lr": 1e-3} if preset == "cifar" else {"optimizer": "sgd", "lr": 2.5e-4}

    def prepare(self, shape: tuple[int, int, int]) -> None:
        with torch.no_grad():
            self.classes: int = self.model(self._anchor.new_zeros(1, *shape)).shape[1]
        preset = self.given["preset"] or choose_preset(shape)
        chosen = {name: value for name, value in self.given.items() if value is not None}
        self.settings: dict[str, Any] = self.given | {"preset": preset} | self.defaults(preset) | chosen
        self.provenance["options"] = self.settings

        self.weights, lr = self.trainable(self.model), self.settings["lr"]
        if self.settings["optimizer"] == "adam":
            self.optimizer: torch.optim.Optimizer = torch.optim.Adam(self.weights, lr, foreach=True)
        else:
            self.optimizer = torch.optim.SGD(self.weights, lr, momentum=0.9, nesterov=True, foreach=True)

    def descend(self, loss: Tensor) -> None:
        """One step, or none if it would spoil the weights."""
        if loss.requires_grad:  # it does not if the model detaches its output
            loss.backward()
        gradients = [weight.grad for weight in self.weights if weight.grad is not None]
        try:
            if not (gradients and nn.utils.get_total_norm(gradients).isfinite()):
                raise ShiftplugError(
                    f"{type(self).__name__}: the gradient is absent or not finite; nothing was learned"
                )
            self.optimizer.step()
        finally:
            self.optimizer.zero_grad()
