"""What `dc-plus` does at each place in the loop."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plugin_dc._features import Features
from plugin_dc._head import ridge_weights, untrained_distance
from plugin_dc._loop import cosine_decay
from plugin_dc._plus.inputs import Inputs
from plugin_dc._plus.options import PlusOptions
from plugin_dc._plus.pool import NetworkPool
from plugin_dc._plus.settings import Settings, training_steps
from plugin_dc._real_data import freeze_norms
from shiftplug import Run

_LOGIT_SCALE_LR = 0.01
_LABEL_LR = 0.005


class PlusRecipe:
    """Descends the real loss of a last layer that ridge regression fits to the set, and matches mean features.

    `synthetic` is (classes, each, C, H, W), in the space of `inputs`.
    """

    divergence_advice = "lower image_lr"

    def __init__(
        self,
        inputs: Inputs,
        synthetic: Tensor,
        fresh: Callable[[], nn.Module],
        options: PlusOptions,
        settings: Settings,
        run: Run,
    ) -> None:
        self.inputs, self.synthetic, self.fresh = inputs, synthetic, fresh
        self.options, self.settings = options, settings
        self.data, self.run, (classes, each) = inputs.data, run, synthetic.shape[:2]
        self.features = Features(self.data, fresh(), run, options.amp)
        self.copies = 2 if settings.mirrored else 1
        self.labels = torch.eye(classes).repeat_interleave(each, dim=0).to(run.device)
        self.log_scale = torch.tensor(math.log(10), device=run.device)  # from the regression's outputs to logits
        # The loss is a mean, so a pixel's gradient shrinks as the set grows. Epsilon must stay well below it.
        groups: list[dict[str, Any]] = [
            {"params": [synthetic]},
            {"params": [self.log_scale], "lr": _LOGIT_SCALE_LR},
            {"params": [self.labels], "lr": _LABEL_LR},
        ]
        self.adam = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12)
        # These keys are in saved checkpoints, so they cannot change.
        self.state: dict[str, Any] = {"labels": self.labels, "log_sharpness": self.log_scale}
        self.pool = None
        if settings.networks:
            self.pool = NetworkPool(fresh, settings, training_steps(classes * each), run.device)
            self.state |= {"networks": self.pool.networks, "network_sgd": self.pool.sgd}

    def begin(self, progress: float) -> tuple[nn.Module, dict[str, Any]]:
        if self.options.soft_labels:
            self.labels.copy_(self.probabilities())
            self.adam.param_groups[2]["lr"] = cosine_decay(_LABEL_LR, progress)
        if self.pool is None:
            network = self.fresh().to(self.run.device)
            freeze_norms(network, self.data, self.inputs.whitening)
        else:
            inputs = self.inputs.storable(self.synthetic.flatten(0, 1))
            network = self.pool.train_next(round(progress * self.settings.iterations), inputs, self.labels).eval()
        self.real = self.features.real(network.requires_grad_(False), self.settings.real_batch, self.inputs.real)
        return network, {}

    def match(self, network: nn.Module, synthetic: Tensor) -> tuple[Tensor, Tensor]:
        features, backward = self.features.synthetic(
            network, synthetic, self._network_inputs, self.copies * synthetic.shape[1]
        )
        labels, log_scale = self.labels.detach().requires_grad_(), self.log_scale.detach().requires_grad_()
        targets = labels.repeat_interleave(self.copies, dim=0) - 1 / len(synthetic)
        scaled = features / self.real.unit
        weights = log_scale.exp() * ridge_weights(scaled.flatten(0, 1), targets, self.settings.ridge)
        loss, weight_gradient = self.real.loss_and_gradient(weights.detach())
        distance = self.settings.means * untrained_distance(scaled, self.real)
        gradients = torch.autograd.grad((weights * weight_gradient).sum() + distance, [features, log_scale, labels])
        self.log_scale.grad = gradients[1]
        self.labels.grad = gradients[2] if self.options.soft_labels else None
        return len(synthetic) * (loss + distance.detach()), backward(gradients[0])

    def learning_rate(self, progress: float) -> float:
        return cosine_decay(self.settings.image_lr, progress)

    def train(self, network: nn.Module, synthetic: Tensor) -> None:
        """An iteration has one step, so the pool trains in `begin`."""

    def probabilities(self) -> Tensor:
        """The labels (images, classes), which a step may have left slightly negative."""
        return F.normalize(self.labels.clamp(min=0), p=1)

    def _network_inputs(self, images: Tensor) -> Tensor:
        """Each image, followed by its mirror image if those are used."""
        images = self.inputs.storable(images)
        return images if self.copies == 1 else torch.stack([images, images.flip(3)], dim=1).flatten(0, 1)
