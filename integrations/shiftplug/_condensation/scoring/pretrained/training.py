"""Training a backbone on a set: a linear probe, or a short fine-tune."""

import copy
import math
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shiftplug._condensation.networks.training import check_trained
from shiftplug._condensation.scoring.pretrained.features import Advance, BackboneImages
from shiftplug._data.transforms import uniform, warp
from shiftplug._models.backbones.backbone import Backbone

PROBE = {"C": 100.0}  # features of unit length need large weights, so the penalty is weak


class ProbeHead(nn.Module):
    """From features to logits."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(weight), nn.Parameter(bias)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(F.normalize(features), self.weight, self.bias)


def fit_probe(features: Tensor, outputs: Tensor) -> ProbeHead:
    """`outputs` run from 0, and miss none. Every class counts alike, as it does in a set. Nothing is random."""
    from sklearn.linear_model import LogisticRegression  # slow to import

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")  # one image per class is expected
        probe = LogisticRegression(**PROBE, class_weight="balanced", max_iter=1000)
        fitted = probe.fit(F.normalize(features).double().numpy(), outputs.numpy())
    weight, bias = torch.from_numpy(fitted.coef_).float(), torch.from_numpy(fitted.intercept_).float()
    if len(weight) == 1:  # of two classes, it gives the difference of the logits
        weight, bias = torch.cat([-weight, weight]) / 2, torch.cat([-bias, bias]) / 2
    return ProbeHead(weight, bias)


# The short fine-tune. Every set gets the same recipe, whatever its size.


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
