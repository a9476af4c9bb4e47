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


def train(network: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor, labels: Tensor, epochs: int) -> None:
    for _ in range(epochs):
        for rows in torch.randperm(len(images)).split(256):
            optimizer.zero_grad()
            F.cross_entropy(network(images[rows]), labels[rows]).backward()
            optimizer.step()


def outer_step(by_class: list[Tensor], ipc: int, inner: int) -> None:
    """A fresh network, one step of the images, and `inner` epochs on them. `by_class` holds normalised images."""
    device = by_class[0].device
    network = convnet(by_class[0].shape[1], len(by_class)).to(device)
    synthetic = torch.randn(len(by_class), ipc, *by_class[0].shape[1:], device=device)
    real = [images[torch.randperm(len(images))[:256]] for images in by_class]
    synthetic -= 0.1 * image_gradient(network, real, synthetic)[1]
    labels = torch.arange(len(by_class), device=device).repeat_interleave(ipc)
    train(network, torch.optim.SGD(network.parameters(), 0.01, 0.5), synthetic.flatten(0, 1), labels, inner)
