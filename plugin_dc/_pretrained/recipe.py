"""What `dc-pretrained` does at each place in the loop."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plugin_dc._head import RealBatch, trained_distance, untrained_distance
from plugin_dc._pretrained.augment import draw_warps, warp
from plugin_dc._pretrained.options import PretrainedOptions
from plugin_dc._pretrained.real_images import RealImages
from plugin_dc._pretrained.soft_backward import SoftBackward
from shiftplug import Run
from shiftplug.toolkit import Backbone, denormalize, may_flip


class PretrainedRecipe:
    """Each iteration's network is one of the backbones. Only a linear head on it is trained."""

    remedy = "check the backbone's weights and preprocessing"

    def __init__(self, real: RealImages, options: PretrainedOptions, run: Run) -> None:
        self.data, self.real, self.options, self.run = real.data, real, options, run
        self.centres = [F.normalize(features).mean(0).to(run.device) for features in real.features]
        self.batches = [
            RealBatch.of(head_inputs(features.to(run.device), centre), real.labels.to(run.device))
            for features, centre in zip(real.features, self.centres, strict=True)
        ]

    def begin(self) -> tuple[nn.Module, dict[str, Any]]:
        self.turn = int(torch.randint(len(self.real.backbones), ()))
        return self.real.backbones[self.turn], {}

    def match(self, network: nn.Module, synthetic: Tensor) -> tuple[Tensor, Tensor]:
        backbone, (classes, ipc) = self.real.backbones[self.turn], synthetic.shape[:2]
        images = denormalize(synthetic.detach().flatten(0, 1), self.data.mean, self.data.std)
        warps = draw_warps(len(images), may_flip(self.data.classes))  # every process draws for every image
        own = torch.tensor(self.run.share(len(images)), dtype=torch.long)
        pieces = own.split(max(1, backbone.batch_size(images.shape[2:]) // 2)) if len(own) else ()

        def forward(piece: Tensor) -> tuple[Tensor, Tensor]:
            given = images[piece].requires_grad_()
            return given, features_of(backbone, given, warps[piece])

        # The head is trained on all the images, but one piece's activations are held. The others are computed twice.
        features = images.new_zeros(len(images), backbone.width)
        with torch.no_grad():
            for piece in pieces[1:]:
                features[piece] = forward(piece)[1]
        held = [forward(piece) for piece in pieces[:1]]
        if held:
            features[pieces[0]] = held[0][1].detach()

        loss, slope = self._distance(self.run.total(features).unflatten(0, (classes, ipc)))
        gradient = torch.zeros_like(images)
        for piece in pieces:
            given, found = held.pop() if held else forward(piece)
            gradient[piece] = torch.autograd.grad(found, given, slope[piece])[0]
        gradient = self.run.total(gradient) * images.new_tensor(self.data.std).view(-1, 1, 1)
        return classes * loss, gradient.view_as(synthetic)

    def rate(self, progress: float) -> float:
        return self.options.image_lr * (1 + math.cos(math.pi * progress)) / 2

    def train(self, network: nn.Module, synthetic: Tensor) -> None:
        """Only the head is trained, and `match` does that anew at each step."""

    def _distance(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and its gradient with respect to `features` (classes, ipc, width), a row for each image."""
        options, real = self.options, self.batches[self.turn]
        inputs = head_inputs(features.requires_grad_(), self.centres[self.turn]) / real.unit
        untrained = untrained_distance(inputs, real)
        trained, real_loss = trained_distance(inputs, real, options.ridge)
        (slope,) = torch.autograd.grad(options.untrained * untrained + options.trained * trained, features)
        return (options.untrained * untrained + options.trained * real_loss).detach(), slope.flatten(0, 1)


def head_inputs(features: Tensor, centre: Tensor) -> Tensor:
    """Features of unit length, as a probe takes them, around their `centre`; and a 1, for the head's bias."""
    return F.pad(F.normalize(features, dim=-1) - centre, (0, 1), value=1.0)


def features_of(backbone: Backbone, images: Tensor, warps: Tensor) -> Tensor:
    if backbone.preprocessing.size not in (None, images.shape[2:]):
        images = backbone.fit(images.cpu()).to(images.device)  # a resize's gradient on a GPU is not repeatable
    images = warp(images, warps).contiguous(memory_format=torch.channels_last)
    with SoftBackward():
        return backbone(images).float()
