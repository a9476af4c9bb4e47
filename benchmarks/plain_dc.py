"""Gradient matching written plainly, with stock layers and whole batches. The tuned path is held to this."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def convnet(channels: int, classes: int) -> nn.Sequential:
    """For 32 x 32 colour images, or 28 x 28 grey ones."""
    layers: list[nn.Module] = []
    for inputs, padding in ((channels, 3 if channels == 1 else 1), (128, 1), (128, 1)):
        convolution = nn.Conv2d(inputs, 128, 3, padding=padding)
        layers += [convolution, nn.GroupNorm(128, 128), nn.ReLU(inplace=True), nn.AvgPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 4 * 4, classes))


def image_gradient(network: nn.Module, real: list[Tensor], synthetic: Tensor) -> tuple[Tensor, Tensor]:
    """The matching loss, and its gradient with respect to `synthetic` (classes, ipc, C, H, W)."""
    synthetic = synthetic.detach().requires_grad_()
    parameters = list(network.parameters())
    loss = synthetic.new_zeros(())
    for label, batch in enumerate(real):
        gradients = []
        for images in (batch, synthetic[label]):
            labels = torch.full((len(images),), label, device=images.device)
            entropy = F.cross_entropy(network(images), labels)
            gradients.append(torch.autograd.grad(entropy, parameters, create_graph=images is not batch))
        for a, b in zip(*gradients, strict=True):
            if a.ndim > 1:
                a, b = a.reshape(len(a), -1), b.reshape(len(b), -1)
                loss = loss + (1 - (a * b).sum(1) / (a.norm(dim=1) * b.norm(dim=1) + 1e-6)).sum()
    return loss.detach(), torch.autograd.grad(loss, synthetic)[0]
