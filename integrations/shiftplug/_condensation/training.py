"""Training a network: one epoch; on a set, as the set asks; and on all the real data."""

import math
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from annotated_types import Ge, Gt, Interval, Predicate
from pydantic import TypeAdapter, ValidationError
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from shiftplug._condensation.class_images import ClassImages
from shiftplug._condensation.networks.architectures import convnet
from shiftplug._condensation.networks.augment import AUGMENTATIONS, augment_batch, may_flip
from shiftplug._condensation.networks.backprop import Backprop, trainable
from shiftplug._condensation.provide import Run
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._condensation.sets.files import has_own_training
from shiftplug._condensation.sets.transforms import normalize
from shiftplug._core.cache import TensorCache
from shiftplug._core.errors import ShiftplugError, whole_number
from shiftplug._core.fingerprints import code_fingerprint
from shiftplug._core.random_state import seeded
from shiftplug._core.runtime import Progress
from shiftplug._models.norm_layers import batch_norms

MIN_STEPS = 300  # on all the data: as many as the paper gives a small set
_MIN_EPOCHS = 2  # where the paper has hundreds: each takes minutes on a CPU, for 50,000 images

Advance = Callable[[int], None]  # is told how many more steps are done


def counting(progress: Progress, total: int) -> Advance:
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        progress(done := done + count, total)

    return advance


def batch_sizes(network: nn.Module, count: int, batch_size: int) -> list[int]:
    """Of an epoch. BatchNorm cannot train on one image, so that joins the batch before it."""
    sizes = [min(batch_size, count - start) for start in range(0, count, batch_size)]
    if count > batch_size > 1 == sizes[-1] and batch_norms(network):
        sizes[-2:] = [batch_size + 1]
    return sizes


def shuffled_batches(network: nn.Module, count: int, batch_size: int) -> list[Tensor]:
    """The rows of each batch of an epoch."""
    return list(torch.randperm(count).split(batch_sizes(network, count, batch_size)))


def train_step(
    network: nn.Module, optimizer: torch.optim.Optimizer, images: Tensor, labels: Tensor, backprop: Backprop | None
) -> Tensor:
    """One step on the mean cross-entropy. Returns the logits from before it."""
    optimizer.zero_grad()
    if backprop is None:
        logits = network(images)
        F.cross_entropy(logits, labels).backward()
    else:
        gradients, logits = backprop.gradients(network, images, labels)
        for parameter, gradient in zip(trainable(network), gradients, strict=True):
            parameter.grad = gradient
    optimizer.step()
    return logits.detach()


def train_epoch(
    network: nn.Module,
    optimizer: torch.optim.Optimizer,
    images: Tensor,
    labels: Tensor,
    *,
    batch_size: int = 256,
    augment: Callable[[Tensor], Tensor] | None = None,
    backprop: Backprop | None = None,
) -> None:
    """Train for one epoch on the mean cross-entropy, shuffling with the global generator.

    Args:
        network: It is put in training mode, and its weights are changed.
        optimizer: Of its parameters.
        images: Floats (N, C, H, W), on the network's device.
        labels: Class numbers (N,), on that device.
        batch_size: The images in a step.
        augment: Applied to each batch.
        backprop: A `Backprop`, which makes the gradients faster. Left out, plain autograd is used.

    Example:
        >>> network = build_network("mlp", (3, 8, 8), 3)
        >>> optimizer = torch.optim.Adam(network.parameters(), lr=0.01)
        >>> for _ in range(30):
        ...     train_epoch(network, optimizer, images - 0.5, labels)
        >>> network(images - 0.5).argmax(1).equal(labels)
        True
    """
    network.train()
    for rows in shuffled_batches(network, len(images), batch_size):
        batch = images[rows] if augment is None else augment(images[rows])
        train_step(network, optimizer, batch, labels[rows], backprop)


def check_trained(network: nn.Module, what: str) -> None:
    if not all(parameter.isfinite().all() for parameter in network.parameters()):
        raise ShiftplugError(f"training {what} diverged, so it has no score")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings that a network is trained with. The defaults are the condensation paper's."""

    augment: str
    epochs: Annotated[int, Gt(0)]
    batch_size: Annotated[int, Gt(0)] = 256
    lr: Annotated[float, Gt(0), Predicate(math.isfinite)] = 0.01
    momentum: Annotated[float, Interval(ge=0, lt=1)] = 0.9
    weight_decay: Annotated[float, Ge(0), Predicate(math.isfinite)] = 5e-4
    schedule: Literal["step", "cosine"] = "step"
    plain_finish: Annotated[float, Interval(ge=0, le=1)] = 0.0  # the last share of the epochs, which only mirrors
    whitening: bool = False
    soft_labels: bool = False

    def steps(self, images: int) -> int:
        return self.epochs * math.ceil(images / self.batch_size)

    def sgd(self, network: nn.Module) -> torch.optim.SGD:
        return torch.optim.SGD(network.parameters(), self.lr, self.momentum, weight_decay=self.weight_decay)

    def rate_factor(self, step: int, steps_per_epoch: int) -> float:
        if self.schedule == "cosine":
            return (1 + math.cos(math.pi * step / (self.epochs * steps_per_epoch))) / 2
        return 1 if step // steps_per_epoch < (self.epochs + 1) // 2 else 0.1  # from half-way

    @property
    def record(self) -> dict[str, Any]:
        """A score's protocol. The last four settings are named only where they are not the paper's."""
        usual = {"schedule": "step", "plain_finish": 0, "whitening": False, "soft_labels": False}
        return {key: value for key, value in asdict(self).items() if key not in usual or value != usual[key]}


def check_training(protocol: str, augment: str | None) -> None:
    if protocol not in ("set", "paper"):
        raise ShiftplugError(f"unknown protocol {protocol!r}; protocols: set, paper")
    if augment is not None and augment not in AUGMENTATIONS:
        raise ShiftplugError(f"unknown augmentation {augment!r}; augmentations: {', '.join(AUGMENTATIONS)}")


def with_flip(augment: str, flip: bool) -> str:
    return augment if flip or f"{augment}-no-flip" not in AUGMENTATIONS else f"{augment}-no-flip"


def recipe_of(
    small: CondensedSet, protocol: str, augment: str | None, epochs: int | None, test_source: str | None = None
) -> Recipe:
    """`augment` and `epochs` are the user's, and come first."""
    check_training(protocol, augment)
    hints: dict[str, Any] = dict(small.provenance.get("training", {}))
    flip = hints.pop("flip", may_flip(small.classes))
    if protocol == "set":
        hints |= {"whitening": small.whitening is not None, "soft_labels": small.soft_labels is not None}
    elif has_own_training(small):
        hints = {}
    if augment is None:
        origin = small.provenance.get("data", {})  # a user's folder may be recorded under that name too
        is_named = origin.get("kind") != "user" or "holdout" in origin
        mnist = test_source == "mnist" or (is_named and origin.get("source") == "mnist")
        augment = hints.get("augment", "crop-scale-rotate" if mnist else "none")
        if not (isinstance(augment, str) and augment in AUGMENTATIONS):
            raise ShiftplugError(f"the set asks for the unknown augmentation {augment!r}; choose one with augment")
    else:
        hints.pop("plain_finish", None)
    hints["augment"] = with_flip(augment, flip)
    hints.setdefault("epochs", 300 if augment == "none" else 1000)
    if epochs is not None:
        hints["epochs"] = whole_number("epochs", epochs)
    try:
        return TypeAdapter(Recipe).validate_python(hints)
    except ValidationError as error:
        first = error.errors()[0]
        raise ShiftplugError(
            f"the set asks to be trained with {first['loc'][0]} {first['input']!r}, which cannot work "
            f"({first['msg']}); choose the protocol paper (--recipe paper)"
        ) from None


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
        for epoch in range(recipe.epochs):
            plain = recipe.epochs - epoch <= recipe.plain_finish * recipe.epochs
            for rows in shuffled_batches(network, len(inputs), recipe.batch_size):
                yield augment_batch(recipe.augment, inputs[rows], targets[rows], len(small.classes), plain=plain)

    def optimizer(self, network: nn.Module) -> tuple[torch.optim.SGD, LambdaLR]:
        """SGD for the weights of `network`, and its schedule. Step both after each batch."""
        recipe, sgd = self._recipe, self._recipe.sgd(network)
        per_epoch = len(batch_sizes(network, len(self._small), recipe.batch_size))
        return sgd, LambdaLR(sgd, lambda step: recipe.rate_factor(step, per_epoch))


def recipe_for_all(data: ClassImages, epochs: int | None = None, augment: str = "none") -> Recipe:
    if epochs is None:
        epochs = max(_MIN_EPOCHS, math.ceil(MIN_STEPS / math.ceil(sum(data.counts) / Recipe.batch_size)))
    return Recipe(augment=augment, epochs=whole_number("epochs", epochs))


def train_on_all(
    network: nn.Module,
    data: ClassImages,
    recipe: Recipe,
    seeds: tuple[int, ...],
    advance: Advance,
    run: Run | None = None,
    amp: bool = False,
) -> Tensor:
    """Train on every image, and return how often each turned from right to wrong, in the order of `data.mixed`."""
    count, device, optimizer = sum(data.counts), next(network.parameters()).device, recipe.sgd(network.train())
    right, forgotten = torch.zeros(count, dtype=torch.bool), torch.zeros(count, dtype=torch.int32)
    state: dict[str, Any] = {"network": network, "sgd": optimizer, "right": right, "forgotten": forgotten}
    done, reported, each = run.restore(**state) if run else 0, 0, math.ceil(count / recipe.batch_size)
    for epoch in range(done // each, recipe.epochs):
        optimizer.param_groups[0]["lr"] = recipe.lr * recipe.rate_factor(epoch * each, each)
        with seeded(*seeds, epoch):
            batches = shuffled_batches(network, count, recipe.batch_size)
        for step, rows in enumerate(batches, start=epoch * each):
            if step < done:
                continue
            images, labels = data.mixed(rows)
            with seeded(*seeds, epoch, step, device=device):
                batch = augment_batch(recipe.augment, normalize(images, data.mean, data.std), labels, len(data))
                logits = train_step(network, optimizer, *batch, Backprop(amp=amp))
            now = (logits.argmax(1) == labels).cpu()
            forgotten[rows] += right[rows] & ~now
            right[rows] = now
            if run:
                run.keep(step + 1, **state)
            advance(step + 1 - reported)
            reported = step + 1
    if done > reported:  # it was resumed after its last step
        advance(done)
    check_trained(network, "on all the data")
    return forgotten


def cached_convnet(
    data: ClassImages, recipe: Recipe, seed: int, device: torch.device, advance: Advance, run: Run | None = None
) -> tuple[nn.Sequential, Tensor]:
    """A ConvNet after `train_on_all`, and what that returned. It is trained once for the same data, recipe and seed."""
    with seeded(seed, 1, 0):
        network = convnet(data.shape, len(data)).to(device)
    key = [code_fingerprint(), torch.__version__, data.identity, recipe.record, seed, device.type]
    if (tensors := (cache := TensorCache("networks")).find(key)) is None:
        forgotten = train_on_all(network, data, recipe, (seed, 1, 0), advance, run)
        cache.keep(key, network.state_dict() | {"forgotten": forgotten})
    else:
        forgotten = tensors.pop("forgotten")
        network.load_state_dict(tensors)
        advance(recipe.steps(len(forgotten)))
    return network.eval(), forgotten
