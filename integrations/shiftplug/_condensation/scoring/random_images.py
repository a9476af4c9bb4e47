"""Random real images, treated as a condensed set's are. What the set scores above them is its images' own gain."""

import torch

from shiftplug._condensation.class_images import ClassImages
from shiftplug._condensation.moments import normalize
from shiftplug._condensation.networks.backprop import Backprop
from shiftplug._condensation.networks.full_training import cached_convnet, usual_epochs
from shiftplug._condensation.scoring.test_set import check_same_shape, read_like_set
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._condensation.sets.packing import pack
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.random_state import seeded
from shiftplug._core.runtime import no_progress
from shiftplug._data.class_matching import as_outputs
from shiftplug._data.image_set import ImageSet


class RandomImages:
    """The images of `real`, for sets of `shape` (C, H, W). `resized` is as for a `TestSet`."""

    def __init__(self, real: ImageSet, shape: tuple[int, ...], resized: bool) -> None:
        self.real, self.data = real, ClassImages(read_like_set(real, shape, resized))
        check_same_shape(shape, self.data.shape, "those to draw at random")
        self.record = real.origin | {"images": len(real), "sha256": self.data.sha256}

    def classes_of(self, small: CondensedSet) -> list[int]:
        """For each class that `small` has, its number in the real data."""
        present = small.labels.unique().tolist()
        outputs = as_outputs(self.real.labels.unique(), self.real.classes, small.classes, present).tolist()
        if missing := [small.classes[label] for place, label in enumerate(present) if place not in outputs]:
            raise ShiftplugError(f"the images to draw at random have none of the set's class {missing[0]!r}")
        return [outputs.index(place) for place in range(len(present))]

    def draw(self, small: CondensedSet, soft: bool, seed: int, index: int, device: torch.device) -> CondensedSet:
        """As many images of each class as `small` has, with its packing, whitening and settings.

        `soft` labels are the predictions of a ConvNet that is trained on all the data, as in DD-Ranking.
        """
        classes, present = self.classes_of(small), small.labels.unique()
        images = torch.empty_like(small.images)
        with seeded(seed, 2, index):
            for label, own in zip(present, classes, strict=True):
                count = int((small.labels == label).sum())
                drawn = self.data.sample(own, count)
                images[small.labels == label] = drawn[torch.arange(count) % len(drawn)]
        soft_labels = None
        if soft:
            teacher, _ = cached_convnet(self.data.to(device), usual_epochs(self.data), seed, device, no_progress)
            logits = Backprop().logits(teacher, normalize(images, self.data.mean, self.data.std).to(device)).cpu()
            soft_labels = torch.zeros(len(small), len(small.classes))
            soft_labels[:, present] = logits[:, classes].softmax(1)
        return CondensedSet(
            pack(images, sharp=small.whitening is not None) if small.packed else images,
            small.slot_labels,
            small.classes,
            mean=small.mean,
            std=small.std,
            provenance=small.provenance,
            packed=small.packed,
            whitening=small.whitening,
            soft_labels=soft_labels,
        )
