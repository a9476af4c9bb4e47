"""Avalanche: a replay buffer that any provider fills."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shiftplug._condensation.provide import providing
from shiftplug._core.errors import ShiftplugError, whole_number
from shiftplug._core.plugins.registry import registry
from shiftplug._core.random_state import seeded
from shiftplug._data.arrays import ArraySet
from shiftplug._data.labels import Labels
from shiftplug.hosts._shared import extra

with extra("avalanche"):
    from avalanche.benchmarks.utils import DataAttribute, TransformGroups, concat_datasets
    from avalanche.benchmarks.utils.classification_dataset import (
        ClassificationDataset,
        TaskAwareSupervisedClassificationDataset,
    )
    from avalanche.training.storage_policy import ExemplarsBuffer

__all__ = ["CondensedBuffer"]


@dataclass(frozen=True)
class _StoredExperience:
    """What is kept of one experience. Its classes are numbered from 0 here, and its images are scaled to [0, 1]."""

    images: list[Tensor]  # of each class
    slots: list[int]  # that they take; a packed slot holds four
    targets: list[list[int]]  # each class's label, and its task label if the experience gives those
    low: Tensor  # the values that 0 and 1 stand for, in each channel
    high: Tensor
    label_like: Any  # a label of the experience: an int and a tensor cannot be put in one batch


class CondensedBuffer(ExemplarsBuffer):
    """A replay buffer that keeps each experience as a few images a class: `ReplayPlugin(n, storage_policy=buffer)`.

    Every class of every experience has an equal share. When the share shrinks, the provider runs again, on what was
    kept. It sees an experience under its eval transform, normalised or not, and the buffer gives images on that scale.

    Args:
        max_size: The most images to keep.
        provider: A registered provider's name.
        ipc: The most images for one class, if that is fewer than its share.
        options: The provider's options.
        seed: The provider's seed.
        device: Where the provider works.
        transform: Augments each kept (C, H, W) image in training.

    Example:
        >>> from avalanche.training.plugins import ReplayPlugin
        >>> replay = ReplayPlugin(100, storage_policy=CondensedBuffer(100, "random"))
        >>> len(replay.storage_policy.buffer)
        0
    """

    def __init__(
        self,
        max_size: int,
        provider: str = "dc-fast",
        *,
        ipc: int | None = None,
        options: Mapping[str, Any] | None = None,
        seed: int = 0,
        device: str | torch.device | None = None,
        transform: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__(whole_number("max_size", max_size))
        self.provider, self.options, self.device, self.transform = provider, dict(options or {}), device, transform
        registry().select("provider", provider).check(self.options)
        self.ipc, self.seed = None if ipc is None else whole_number("ipc", ipc), whole_number("seed", seed, least=0)
        self._memories: list[_StoredExperience] = []

    def post_adapt(self, agent_state: Any, exp: Any) -> None:
        """Add the experience `exp`, once it has been trained on. `agent_state` is not used."""
        if len(exp.dataset):
            self._fit([*self._memories, _whole(exp.dataset.eval())], self.max_size)

    def resize(self, strategy: Any, new_size: int) -> None:
        """Keep `new_size` images at most from now on. `strategy` is not used."""
        self._fit(self._memories, whole_number("new_size", new_size, least=0))

    def _fit(self, memories: list[_StoredExperience], size: int) -> None:
        memories = memories if size else []
        if (classes := sum(len(memory.slots) for memory in memories)) > size:
            raise ShiftplugError(f"{size} images cannot hold {classes} classes; give the buffer one or more for each")
        share = min(size // max(classes, 1), self.ipc or size)
        self._memories, self.max_size = [self._reduced(memory, share) for memory in memories], size
        self.buffer = concat_datasets([self._dataset(memory) for memory in self._memories])

    def _reduced(self, memory: _StoredExperience, ipc: int) -> _StoredExperience:
        large = [label for label, slots in enumerate(memory.slots) if slots > ipc]
        if not large:
            return memory
        real = [memory.images[label] for label in large]
        if len(real) == 1:  # gradient matching needs a second class: the same pixels in no order
            with seeded(self.seed):
                real.append(real[0].flatten(2)[..., torch.randperm(real[0][0, 0].numel())].view_as(real[0]))
        labels = torch.arange(len(real)).repeat_interleave(torch.tensor(list(map(len, real))))
        names = [str(memory.targets[label][0]) for label in large] + ["noise"] * (len(real) - len(large))
        data = ArraySet(torch.cat(real), Labels(labels, names), "an experience")
        images, slots = list(memory.images), list(memory.slots)
        with providing(self.provider, data, self.options, ipc, self.seed, self.device, None, None, plain=True) as small:
            for number, label in enumerate(large):
                images[label], slots[label] = small.images[small.labels == number], ipc
        return replace(memory, images=images, slots=slots)

    def _dataset(self, memory: _StoredExperience) -> Any:
        images = torch.cat(memory.images) * (memory.high - memory.low) + memory.low
        targets = [target for target, own in zip(memory.targets, memory.images, strict=True) for _ in own]
        labels, *tasks = map(list, zip(*targets, strict=True))
        given = torch.tensor(labels) if isinstance(memory.label_like, Tensor) else labels
        attributes = [DataAttribute(labels, "targets")]
        attributes += [DataAttribute(each, "targets_task_labels", use_in_getitem=True) for each in tasks]
        return (TaskAwareSupervisedClassificationDataset if tasks else ClassificationDataset)(
            [list(zip(images, given, strict=True))],
            data_attributes=attributes,
            transform_groups=TransformGroups({"train": self.transform, "eval": None}),
        )


def _whole(dataset: Any) -> _StoredExperience:
    items = [dataset[row] for row in range(len(dataset))]
    usable = all(isinstance(item[0], Tensor) and item[0].is_floating_point() and item[0].ndim == 3 for item in items)
    if not (usable and len({item[0].shape for item in items}) == 1 and len(items[0]) in (2, 3)):
        raise ShiftplugError(
            "an experience's eval transform must give (image, label) or (image, label, task), "
            "with float CHW images of one size"
        )
    if isinstance(items[0][1], Mapping) or torch.as_tensor(items[0][1]).numel() != 1:
        raise ShiftplugError("condensation needs one class for each image, and this experience has masks or boxes")
    images, label_like = torch.stack([item[0] for item in items]).float(), items[0][1]
    targets, classes = torch.tensor([list(map(int, item[1:])) for item in items]).unique(dim=0, return_inverse=True)
    low, high = images.amin((0, 2, 3)).clamp(max=0).view(-1, 1, 1), images.amax((0, 2, 3)).clamp(min=1).view(-1, 1, 1)
    by_class = [(images[classes == label] - low) / (high - low) for label in range(len(targets))]
    return _StoredExperience(by_class, list(map(len, by_class)), targets.tolist(), low, high, label_like)
