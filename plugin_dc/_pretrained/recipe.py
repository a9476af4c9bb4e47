"""What `dc-pretrained` does at each place in the loop."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from plugin_dc._head import RealBatch, head_loss
from plugin_dc._loop import cosine_decay
from plugin_dc._pretrained.options import PretrainedOptions
from plugin_dc._pretrained.real_images import RealImages
from plugin_dc._pretrained.views import DISTORTED, PLAIN, ViewedBackbone, draw_warps, warp
from shiftplug import Run
from shiftplug.toolkit import denormalize

_PLAIN_SHARE = 1 / 3  # of the iterations; the others are distorted
_FINAL_SHARE = 0.25  # the last share of them, which sees the images exactly as a probe will
_MOMENTUM = 0.8
_FULL_STEP_SIDE = 64  # a larger image has more pixels to work with, so each need change less
_LONGEST_PERIOD = 32  # in pixels; coarser patterns are favoured no further


class Target:
    """`features` (images, width) are those of real images. Synthetic ones are (classes, ipc, width)."""

    def __init__(self, features: Tensor, labels: Tensor, options: PretrainedOptions) -> None:
        self.options, self.centre = options, F.normalize(features).mean(0)
        self.real = RealBatch.of(self._head_inputs(features), labels.to(features.device))

    def distance(self, synthetic: Tensor) -> tuple[Tensor, Tensor]:
        """The loss, and its gradient with respect to `synthetic`."""
        options, synthetic = self.options, synthetic.detach().requires_grad_()
        inputs = self._head_inputs(synthetic)
        loss = head_loss(inputs, self.real, untrained=options.untrained, trained=options.trained, ridge=options.ridge)
        return loss.detach(), torch.autograd.grad(loss, synthetic)[0]

    def _head_inputs(self, features: Tensor) -> Tensor:
        """Of unit length, as a probe takes them, and centred; with a 1, for the head's bias."""
        return F.pad(F.normalize(features, dim=-1) - self.centre, (0, 1), value=1.0)


class NaturalSGD(torch.optim.Optimizer):
    """SGD with momentum, whose steps have the spectrum, the colours and the contrast of real images.

    A backbone's raw gradient is fine, coloured texture, which moves that backbone's features and no other's. Filtering
    the gradient equals learning the image as a sum of levels of rising resolution, in decorrelated colours.

    Args:
        images: (classes, ipc, C, H, W).
        free: Which of their pixels may change, (classes, ipc, 1, H, W).
        colours: The covariance of a real pixel's channels, (C, C).
        contrast: For each class, the deviation of the pixels within a real image.
        bounds: Black and white in each channel, (2, C, 1, 1). No pixel leaves them.
    """

    def __init__(self, images: Tensor, free: Tensor, colours: Tensor, contrast: Tensor, bounds: Tensor) -> None:
        super().__init__([images], {"lr": 0.0})
        self.images, self.free, self.colours, self.bounds = images, free, colours, bounds
        side = math.sqrt(images.shape[-2] * images.shape[-1])
        self.step_scale = contrast.view(-1, 1, 1, 1, 1) * min(1, math.sqrt(_FULL_STEP_SIDE / side))
        self.spectrum = natural_spectrum(*images.shape[-2:]).to(images.device)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        images = self.images
        assert images.grad is not None
        smooth = torch.fft.irfft2(torch.fft.rfft2(self.free * images.grad) * self.spectrum, images.shape[-2:])
        direction = self.free * _unit_rms(torch.einsum("dc,kichw->kidhw", self.colours, smooth))
        momentum = self.state[images].setdefault("momentum", torch.zeros_like(images))
        momentum.lerp_(direction, 1 - _MOMENTUM)
        noise = math.sqrt((1 - _MOMENTUM) / (1 + _MOMENTUM))  # what is left of unrelated directions
        images.sub_(self.param_groups[0]["lr"] / noise * self.step_scale * momentum).clamp_(*self.bounds)


def natural_spectrum(height: int, width: int) -> Tensor:
    """The power of photographs, which falls with the square of the frequency. It is laid out as by `rfft2`."""
    frequency = torch.hypot(torch.fft.fftfreq(height)[:, None], torch.fft.rfftfreq(width))
    return (frequency * _LONGEST_PERIOD).clamp(min=1) ** -2


def _unit_rms(images: Tensor) -> Tensor:
    """An image of zeros stays so."""
    peak = images.abs().amax((-3, -2, -1), keepdim=True).clamp(min=1e-30)  # the squares of small gradients underflow
    images = images / peak
    return images / images.square().mean((-3, -2, -1), keepdim=True).sqrt().clamp(min=1e-30)


class PretrainedRecipe:
    """Each iteration's network is one of the backbones, in one of the views. Only a linear head on it is trained."""

    divergence_advice = "check the backbone's weights and preprocessing"

    def __init__(self, real: RealImages, options: PretrainedOptions, iterations: int, run: Run) -> None:
        self.data, self.real, self.options, self.run = real.data, real, options, run
        self.iterations = iterations
        self.plain = [ViewedBackbone(each, PLAIN, real.data.shape) for each in real.backbones]

    def begin(self, iteration: int) -> tuple[nn.Module, dict[str, Any]]:
        real, self.is_finishing = self.real, iteration / self.iterations >= 1 - _FINAL_SHARE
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
