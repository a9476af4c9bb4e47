"""What `dc-pretrained` does at each place in the loop."""

from typing import Any

import torch
from torch import Tensor, nn

from plugin_dc._loop import cosine_decay
from plugin_dc._pretrained.options import PretrainedOptions
from plugin_dc._pretrained.real_images import RealImages
from plugin_dc._pretrained.target import Target
from plugin_dc._pretrained.views import DISTORTED, PLAIN, ViewedBackbone
from plugin_dc._pretrained.warps import draw_warps, warp
from shiftplug import Run
from shiftplug.toolkit import denormalize

_PLAIN_SHARE = 1 / 3  # of the iterations; the others are distorted
_FINAL_SHARE = 0.25  # the last share of them, which sees the images exactly as a probe will


class PretrainedRecipe:
    """Each iteration's network is one of the backbones, in one of the views. Only a linear head on it is trained."""

    divergence_advice = "check the backbone's weights and preprocessing"

    def __init__(self, real: RealImages, options: PretrainedOptions, run: Run) -> None:
        self.data, self.real, self.options, self.run = real.data, real, options, run
        self.plain = [ViewedBackbone(each, PLAIN, real.data.shape) for each in real.backbones]

    def begin(self, progress: float) -> tuple[nn.Module, dict[str, Any]]:
        real, self.is_finishing = self.real, progress >= 1 - _FINAL_SHARE
        index, view = (int(torch.randint(len(choices), ())) for choices in (real.backbones, DISTORTED))
        self.backbone = real.backbones[index]
        if torch.rand(()) < _PLAIN_SHARE or self.is_finishing or not real.viewed.any():
            network, features, labels = self.plain[index], real.features[index], real.labels
        else:
            network = real.networks[index][view]
            features, labels = real.view_features[index][:, view], real.labels[real.viewed]
        self.target = Target(features.to(self.run.device), labels, self.options)
        return network, {}

    def match(self, network: nn.Module, synthetic: Tensor) -> tuple[Tensor, Tensor]:
        images = self.real.as_stored(denormalize(synthetic.detach().flatten(0, 1), self.data.mean, self.data.std))
        warps = draw_warps(len(images))  # every process draws for every image
        own = torch.tensor(self.run.share(len(images)), dtype=torch.long)
        pieces = list(own.split(max(1, self.backbone.batch_size(images.shape[2:]) // 2))) if len(own) else []

        def forward(piece: Tensor) -> tuple[Tensor, Tensor]:
            given = images[piece].requires_grad_()
            fitted = self._fitted(given)
            return given, network(fitted if self.is_finishing else warp(fitted, warps[piece]))

        # The head is trained on all the images, but only the first piece's activations are held until then.
        features = images.new_zeros(len(images), self.backbone.width)
        with torch.no_grad():
            for piece in pieces[1:]:
                features[piece] = forward(piece)[1]
        held = [forward(piece) for piece in pieces[:1]]
        if held:
            features[pieces[0]] = held[0][1].detach()

        loss, feature_gradient = self.target.distance(self.run.total(features).unflatten(0, synthetic.shape[:2]))
        gradient = torch.zeros_like(images)
        for piece in pieces:
            given, found = held.pop() if held else forward(piece)
            gradient[piece] = torch.autograd.grad(found, given, feature_gradient.flatten(0, 1)[piece])[0]
        gradient = self.run.total(gradient) * images.new_tensor(self.data.std).view(-1, 1, 1)
        return len(synthetic) * loss, gradient.view_as(synthetic)

    def learning_rate(self, progress: float) -> float:
        return cosine_decay(self.options.image_lr, progress)

    def train(self, network: nn.Module, synthetic: Tensor) -> None:
        """Only the head is trained, and `match` does that anew at each step."""

    def _fitted(self, images: Tensor) -> Tensor:
        if self.backbone.preprocessing.size in (None, images.shape[2:]):
            return images
        return self.backbone.fit(images.cpu()).to(images.device)  # a resize's gradient on a GPU is not repeatable
