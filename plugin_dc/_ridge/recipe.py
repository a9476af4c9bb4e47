"""What `dc-fast` and `dc-plus` do at each place in the loop."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plugin_dc._head import LOGIT_SCALE, head_loss
from plugin_dc._loop import cosine_decay
from plugin_dc._ridge.networks import Networks

_LOGIT_SCALE_LR = 0.01
_LABEL_LR = 0.005


class RidgeRecipe:
    """Adam steps the images `synthetic` (classes, n, C, H, W) down `head_loss` and their total variation."""

    divergence_advice = "lower image_lr"

    def __init__(self, networks: Networks, synthetic: Tensor) -> None:
        self.networks, self.synthetic = networks, synthetic
        self.inputs, self.settings, self.run = networks.inputs, networks.settings, networks.run
        self.data = self.inputs.data
        each = synthetic.shape[1] * (4 if self.inputs.as_slots else 1)
        self.labels = torch.eye(len(synthetic)).repeat_interleave(each, dim=0).to(synthetic.device)
        self.log_scale = torch.tensor(math.log(LOGIT_SCALE), device=synthetic.device)
        groups: list[dict[str, Any]] = [
            {"params": [synthetic]},
            {"params": [self.log_scale], "lr": _LOGIT_SCALE_LR},
            {"params": [self.labels], "lr": _LABEL_LR},
        ]
        # The loss is a mean, so a pixel's gradient shrinks as the set grows. Epsilon must stay well below it.
        self.adam = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-12)
        # These keys are in saved checkpoints, so they cannot change.
        learned = {"labels": self.labels, "log_sharpness": self.log_scale} if self.settings.own_training else {}
        self.state = networks.state | learned

    def begin(self, iteration: int) -> tuple[nn.Module, dict[str, Any]]:
        if self.settings.soft_labels:
            self.labels.copy_(self.probabilities())
            self.adam.param_groups[2]["lr"] = cosine_decay(_LABEL_LR, iteration / self.settings.iterations)
        network, self.real = self.networks.draw(iteration, self.synthetic.flatten(0, 1), self.labels)
        return network, {}

    def match(self, network: nn.Module, synthetic: Tensor) -> tuple[Tensor, Tensor]:
        settings, classes = self.settings, len(synthetic)
        images = synthetic.detach().requires_grad_()
        labels = self.labels.detach().requires_grad_(settings.soft_labels)
        log_scale = self.log_scale.detach().requires_grad_(settings.own_training)
        inputs, targets = self.inputs.synthetic(images.flatten(0, 1)), labels
        if settings.mirrored:
            inputs = torch.stack([inputs, inputs.flip(3)], dim=1).flatten(0, 1)
            targets = labels.repeat_interleave(2, dim=0)

        # Every process fits the last layer to all the features, and takes their gradient back through its own.
        own = self.networks.synthetic_features(network, inputs.unflatten(0, (classes, -1)))
        features = self.run.total(own.detach()).requires_grad_()
        weights = {"untrained": settings.means, "trained": settings.trained, "ridge": settings.ridge}
        loss = head_loss(features, self.real, **weights, labels=targets, logit_scale=log_scale.exp())
        if settings.smooth:
            loss = loss + settings.smooth * variation(images)
        loss.backward()
        self.labels.grad, self.log_scale.grad = labels.grad, log_scale.grad
        gradient = torch.autograd.grad(own, images, features.grad)[0] if own.requires_grad else torch.zeros_like(images)
        gradient = self.run.total(gradient)
        return classes * loss.detach(), gradient if images.grad is None else gradient + images.grad

    def learning_rate(self, progress: float) -> float:
        return cosine_decay(self.settings.image_lr, progress)

    def train(self, network: nn.Module, synthetic: Tensor) -> None:
        """The last layer is fitted anew in `match`, and a pool trains in `begin`."""

    def probabilities(self) -> Tensor:
        """The labels (images, classes), which a step may have left slightly negative."""
        return F.normalize(self.labels.clamp(min=0), p=1)


def variation(images: Tensor) -> Tensor:
    """The mean step between neighbouring pixels, down plus across. Rounded at zero, where a sign would be erratic."""
    steps = (images.diff(dim=axis) for axis in (-2, -1) if images.shape[axis] > 1)
    return sum((F.smooth_l1_loss(step, torch.zeros_like(step), beta=0.02) for step in steps), 0 * images.sum())
