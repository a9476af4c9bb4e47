"""`Training`: what `score` does with a set, for a user's own loop."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from shiftplug._condensation.moments import normalize
from shiftplug._condensation.networks.augment import augment_batch
from shiftplug._condensation.networks.training import batch_sizes, shuffled_batches
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._condensation.training.recipe import Recipe, recipe_of
from shiftplug._core.errors import ShiftplugError


class Training:
    """All that a condensed set needs in training: its whitening, augmentation, labels and learning rate.

    A set that asks for nothing gets the condensation paper's protocol. `score` trains its networks with this class.

    Args:
        small: A condensed set. The network needs an output for each of its `classes`.
        protocol: "set" follows the set. "paper" leaves out any whitening, soft labels and settings of its own.
        augment: In place of the protocol's, as `score` takes it.
        epochs: In place of the protocol's.

    Example:
        >>> training = shiftplug.Training(small, epochs=100)
        >>> network = shiftplug.toolkit.build_network("mlp", (3, 8, 8), 3)
        >>> optimizer, schedule = training.optimizer(network)
        >>> for inputs, targets in training.batches(network):
        ...     optimizer.zero_grad()
        ...     torch.nn.functional.cross_entropy(network(inputs), targets).backward()
        ...     optimizer.step()
        ...     schedule.step()
        >>> network(training.preprocess(small.images)).argmax(1).equal(small.labels)
        True
    """

    def __init__(
        self, small: CondensedSet, *, protocol: str = "set", augment: str | None = None, epochs: int | None = None
    ) -> None:
        if not isinstance(small, CondensedSet):
            raise ShiftplugError(f"Training takes a CondensedSet, not {type(small).__name__}; see CondensedSet.load")
        self._small, self._recipe = small, recipe_of(small, protocol, augment, epochs)

    @classmethod
    def _with_recipe(cls, small: CondensedSet, recipe: Recipe) -> "Training":
        """For `score`, which settles and records the recipe before it trains."""
        training = cls.__new__(cls)
        training._small, training._recipe = small, recipe
        return training

    @property
    def settings(self) -> dict[str, Any]:
        """The augmentation, the epochs, the batch size and SGD's settings, by name."""
        return self._recipe.record

    def preprocess(self, images: Tensor) -> Tensor:
        """From `images` (N, C, H, W) on the [0, 1] scale to the network's input. Every test image needs this."""
        whitening = self._small.whitening if self._recipe.whitening else None
        if not images.is_floating_point():
            raise ShiftplugError(
                f"preprocess takes floats on the [0, 1] scale, not {images.dtype}; divide bytes by 255"
            )
        if whitening is not None and images.shape[1:] != whitening.gains.shape:
            sides = ", ".join(map(str, whitening.gains.shape))
            raise ShiftplugError(f"the set's whitening takes images of (N, {sides}), not {tuple(images.shape)}")
        images = normalize(images, self._small.mean, self._small.std)
        return images if whitening is None else whitening(images)

    def batches(self, network: nn.Module) -> Iterator[tuple[Tensor, Tensor]]:
        """The inputs and targets of every step of every epoch, on the device of `network`.

        Targets are labels (N,) or probabilities (N, classes), and `cross_entropy` takes both. Shuffling and
        augmentation draw from the global generator.
        """
        small, recipe, device = self._small, self._recipe, next(network.parameters()).device
        inputs = self.preprocess(small.images).to(device)
        soft_labels = small.soft_labels if recipe.soft_labels else None
        targets = (small.labels if soft_labels is None else soft_labels).to(device)
        for _ in range(recipe.epochs):
            for rows in shuffled_batches(network, len(inputs), recipe.batch_size):
                yield augment_batch(recipe.augment, inputs[rows], targets[rows], len(small.classes))

    def optimizer(self, network: nn.Module) -> tuple[torch.optim.SGD, LambdaLR]:
        """SGD for the weights of `network`, and its schedule. Step both after each batch."""
        recipe = self._recipe
        sgd = torch.optim.SGD(network.parameters(), recipe.lr, recipe.momentum, weight_decay=recipe.weight_decay)
        per_epoch = len(batch_sizes(network, len(self._small), recipe.batch_size))
        return sgd, LambdaLR(sgd, lambda step: recipe.rate_factor(step, per_epoch))
