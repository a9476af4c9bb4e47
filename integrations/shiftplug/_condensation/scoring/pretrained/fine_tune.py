"""The short fine-tune. Every set gets the same recipe, whatever its size."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from shiftplug._condensation.networks.full_training import check_trained
from shiftplug._condensation.scoring.pretrained.features import Advance
from shiftplug._condensation.scoring.pretrained.images import BackboneImages
from shiftplug._condensation.scoring.pretrained.probe import ProbeHead
from shiftplug._data.transforms import uniform, warp
from shiftplug._models.backbones.backbone import Backbone

BATCH_SIZE = 8
LEARNING_RATE = 1e-5  # of Adam, with cosine decay. It is low, to preserve the pretrained features.
_LEAST_SIDE = 0.7  # of a crop, as a share of the image's


def crop_and_flip(images: Tensor, flip: bool) -> Tensor:
    """A random crop of each image, enlarged to its size. Draws from the global generator."""
    count, size = len(images), torch.tensor([images.shape[3], images.shape[2]])
    zoom = 1 / uniform(_LEAST_SIDE, 1, count, 1).expand(-1, 2)
    shift = uniform(-1, 1, count, 2) * (zoom - 1) * size / 2
    mirror = torch.stack([torch.where((torch.rand(count) < 0.5) & flip, -1.0, 1.0), torch.ones(count)], dim=1)
    return warp(images, torch.zeros(count), zoom * mirror, shift, "border")


def batches(outputs: Tensor, steps: int) -> tuple[Tensor, ...]:
    """Full batches, from one shuffle after another. A smaller class is repeated, so that all count alike."""
    counts = outputs.bincount()
    classes = outputs.argsort(stable=True).split(counts.tolist())
    rows = torch.cat([own[torch.arange(int(counts.max())) % len(own)] for own in classes])
    shuffles = [rows[torch.randperm(len(rows))] for _ in range(math.ceil(steps * BATCH_SIZE / len(rows)))]
    return torch.cat(shuffles)[: steps * BATCH_SIZE].split(BATCH_SIZE)


def fine_tune(
    backbone: Backbone,
    head: ProbeHead,
    images: BackboneImages,
    outputs: Tensor,
    steps: int,
    flip: bool,
    advance: Advance,
) -> tuple[Backbone, ProbeHead]:
    """Trained copies of both. They stay in eval mode, so BatchNorm keeps its statistics, and nothing drops out."""
    device = backbone.device
    tuned, head = copy.deepcopy(backbone).eval(), copy.deepcopy(head).to(device)
    weights = [each.requires_grad_() for each in (*tuned.parameters(), *head.parameters()) if each.is_floating_point()]
    optimizer = torch.optim.Adam(weights, LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for places in batches(outputs, steps):
        batch = crop_and_flip(tuned.fit(images.read(places).to(device)), flip)
        F.cross_entropy(head(tuned(batch)), outputs[places].to(device)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        advance(len(places))
    check_trained(tuned, backbone.name)
    return tuned, head.cpu()
