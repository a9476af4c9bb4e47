"""DeYO (Lee et al., ICLR 2024): entropy on the images whose prediction is confident, and rests on shape."""

import torch
from torch import Tensor, nn

from shiftplug._adaptation.augment import resized
from shiftplug._adaptation.baselines.gradient_method import GradientMethod, lower_norm_parameters
from shiftplug._adaptation.baselines.options import DeYOOptions
from shiftplug._models.tasks import entropy

_WEIGHT_MARGIN = 0.4  # the paper's Ent0, as a fraction of the maximum entropy


def shuffled_patches(images: Tensor, patches: int, generator: torch.Generator) -> Tensor:
    """Each image with its patches in an order of its own. That destroys shapes, and keeps textures."""
    count, channels, *size = images.shape
    height, width = (max(side // patches, 1) for side in size)
    even = resized(images, [patches * height, patches * width])
    tiles = even.reshape(count, channels, patches, height, patches, width).permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
    order = torch.rand(count, patches**2, generator=generator).argsort(dim=1)
    order += patches**2 * torch.arange(count)[:, None]
    grid = tiles[order.to(images.device)].unflatten(1, (patches, patches))
    return resized(grid.permute(0, 3, 1, 4, 2, 5).reshape(even.shape), size)


class DeYO(GradientMethod[DeYOOptions], seed_globals=False):
    options_type = DeYOOptions

    def trainable(self, model: nn.Module) -> list[nn.Parameter]:
        return lower_norm_parameters(model)

    def step(self, images: Tensor) -> Tensor:
        logits = self.model(images)
        entropies = entropy(logits)
        reliable = entropies < self.options.entropy_margin * self.max_entropy
        if not reliable.any():
            return logits
        entropies = entropies[reliable]
        with torch.no_grad():
            probability, label = logits[reliable].softmax(dim=1).max(dim=1, keepdim=True)
            shuffled = shuffled_patches(images[reliable], self.options.patches, self.generator)
            destroyed = self.model(shuffled).softmax(dim=1)
            plpd = (probability - destroyed.gather(1, label))[:, 0]  # the pseudo-label probability difference
            importance = (_WEIGHT_MARGIN * self.max_entropy - entropies).exp() + plpd.exp()
        if (chosen := plpd > self.options.plpd).any():
            self.descend((importance * entropies)[chosen].mean())
        return logits
