"""Classes that have fewer images than `ipc`. The provider works on repeats of them, and the set gets the real ones."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shiftplug._condensation.class_images import ClassImages
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._core.errors import ShiftplugError
from shiftplug._data.image_set import ImageSet
from shiftplug._data.layouts.holdout import Holdout


def check_class_sizes(data: ImageSet, ipc: int, keep_small_classes: bool) -> None:
    if isinstance(data, Holdout) and not data.is_test:
        data.require_every_class()
    present, counts = data.labels.unique(return_counts=True)
    if (fewest := int(counts.min())) < ipc and not keep_small_classes:
        name, held = data.classes[present[counts.argmin()]], " that are not held out" * ("holdout" in data.origin)
        raise ShiftplugError(
            f"class {name!r} has only {fewest} images{held}; lower ipc from {ipc} to {fewest}, or keep "
            f"small classes whole with --keep-small-classes (keep_small_classes=True in Python)"
        )


def with_small_classes_whole(
    made: CondensedSet, data: ClassImages, ipc: int, fit: Callable[[Tensor, Sequence[int]], Tensor]
) -> CondensedSet:
    """`made`, with the real images of each small class in place of its own. `fit` brings them to its size."""
    small = [label for label, count in enumerate(data.counts) if count < ipc]
    if not small:
        return made
    if made.packed:
        warnings.warn("a slot cannot hold a whole image, so this set is kept unpacked", stacklevel=1)
    parts = [
        fit(data.images(label), made.images.shape[2:]) if label in small else made.images[made.labels == label]
        for label in range(len(data))
    ]
    labels = torch.repeat_interleave(torch.tensor([len(part) for part in parts]))
    record = made.provenance | {"whole_classes": [data.classes[label] for label in small]}
    if (soft_labels := made.soft_labels) is not None:
        hard = torch.eye(len(data))
        soft_labels = torch.cat(
            [
                hard[label].expand(len(part), -1) if label in small else soft_labels[made.labels == label]
                for label, part in enumerate(parts)
            ]
        )
    return CondensedSet(torch.cat(parts), labels, provenance=record, whitening=made.whitening, soft_labels=soft_labels)
