"""What the contract is checked on: a small model for each task, and a stream that gives a method something to learn."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shiftplug._core.random_state import new_generator, seeded
from shiftplug._core.runtime import gradients_enabled

CLASSES = 3
SHAPE = (3, 12, 12)
BATCH_SIZE = 16
_DOMAIN_BATCHES = (16, 8, 8, 4)  # the first is long enough for a method to settle


def scenes(count: int, shape: Sequence[int], generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Smooth, like photographs: soft blobs under faint stripes, whose slant is the class. Also their labels."""
    labels = torch.randint(CLASSES, (count,), generator=generator)
    blobs = F.interpolate(torch.rand(count, shape[0], 3, 3, generator=generator), shape[1:], mode="bilinear")
    slants = (labels * torch.pi / CLASSES).view(-1, 1, 1, 1)
    phases = 7 * torch.rand(count, 1, 1, 1, generator=generator)
    places = slants.cos() * torch.arange(shape[1])[:, None] + slants.sin() * torch.arange(shape[2])
    return 0.15 + 0.7 * blobs + 0.1 * (1.2 * places + phases).sin(), labels


def drifting_stream() -> list[Tensor]:
    """Batches of four domains: impulse noise, haze, Gaussian noise, and impulse noise again."""
    generator = new_generator(1)
    first, hazy, noisy, last = (scenes(count * BATCH_SIZE, SHAPE, generator)[0] for count in _DOMAIN_BATCHES)
    kept = torch.rand(len(first), 1, *SHAPE[1:], generator=generator) > 0.3
    noise = 0.2 * torch.randn(noisy.shape, generator=generator)
    domains = first * kept, 0.2 * hazy + 0.7, (noisy + noise).clamp(0, 1), last * kept[: len(last)]
    return [batch.clone() for batch in torch.cat(domains).split(BATCH_SIZE)]


def dense_stream() -> list[Tensor]:
    """A few frames of each of those domains."""
    return [batch[:4].clone() for batch in drifting_stream()[::4]]


def classifier(channels: int) -> nn.Module:
    """Has what trips methods up: BatchNorm2d, BatchNorm1d and dropout. Takes any image size."""
    return copy.deepcopy(_trained(channels))


def vit(channels: int) -> nn.Module:
    """For the methods that need one. It is not trained, and takes any image size."""
    from timm.models import VisionTransformer  # slow to import

    with gradients_enabled(), seeded(0):
        sizes = {"in_chans": channels, "num_classes": CLASSES, "embed_dim": 8, "depth": 2, "num_heads": 2}
        return VisionTransformer(12, 4, dynamic_img_size=True, dynamic_img_pad=True, **sizes)


class Segmenter(nn.Module):
    """Its map has half the image's size. As in DeepLab, one branch has a BatchNorm after global pooling."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        layers = list(classifier(channels).children())
        self.body, self.pooled = nn.Sequential(*layers[:6]), nn.Sequential(*layers[6:])
        with seeded(0):
            self.head = nn.Conv2d(8, CLASSES, 2, stride=2)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        features = self.body(images)
        return self.head(features) + self.pooled(features)[..., None, None] / 4


class Detector(Segmenter):
    """Gives a box for each class, as torchvision's detectors do. Its first BatchNorm is frozen, as theirs are."""

    def __init__(self, channels: int) -> None:
        from torchvision.ops import FrozenBatchNorm2d  # slow to import

        super().__init__(channels)
        frozen = FrozenBatchNorm2d(8).eval()
        frozen.load_state_dict(self.body[1].state_dict())
        self.body[1] = frozen

    def forward(self, images: Tensor) -> Any:
        maps = super().forward(images)  # pooled on the CPU, since Apple's MPS needs sides that divide
        pooled = F.adaptive_avg_pool2d(maps.cpu(), 2).to(maps.device).flatten(2).sigmoid()
        halves = pooled.new_tensor([images.shape[3], images.shape[2]] * 2) / 2
        boxes, labels = (pooled + pooled.new_tensor([0, 0, 1, 1])) * halves, torch.arange(CLASSES, device=images.device)
        return [
            {"boxes": own, "scores": scores, "labels": labels}
            for own, scores in zip(boxes, pooled.mean(dim=2), strict=True)
        ]


MODELS: dict[str, Callable[[int], nn.Module]] = {
    "classification": classifier,
    "segmentation": Segmenter,
    "detection": Detector,
}


@functools.cache
def _trained(channels: int) -> nn.Module:
    with gradients_enabled(), seeded(0):
        layers: list[nn.Module] = []
        for inputs in (channels, 8):
            layers += [nn.Conv2d(inputs, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()]
        head = nn.Flatten(), nn.Dropout(0.1), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, CLASSES)
        network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), *head)
        adam = torch.optim.Adam(network.parameters(), 0.02)
        for _ in range(80):
            images, labels = scenes(32, (channels, *SHAPE[1:]), torch.default_generator)
            F.cross_entropy(network(images), labels).backward()
            adam.step()
            adam.zero_grad()
    return network.eval()
