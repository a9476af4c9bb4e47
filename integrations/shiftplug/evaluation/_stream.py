"""Turns domains into the stream that a method is played, and refuses beforehand what could not be played."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shiftplug._errors import ShiftplugError, brief, whole_number
from shiftplug._method import Method
from shiftplug._runtime import seeded
from shiftplug.data._folders import FolderSet
from shiftplug.data._preprocessing import Preprocessing
from shiftplug.data._sets import ImageSet
from shiftplug.data._wrap import Data, as_image_set
from shiftplug.models._classifier import Classifier
from shiftplug.toolkit import choose_preset

_BATCH_SIZES = {"cifar": 200, "imagenet": 64}  # the field's


@dataclass(frozen=True)
class Domain:
    name: str
    data: ImageSet
    batches: Sequence[Tensor]  # the rows of each, in playing order


@dataclass(frozen=True)
class Stream:
    domains: Sequence[Domain]
    batch_size: int
    limit: int | None
    seed: int


def device_of(method: Method) -> torch.device:
    return next((t.device for t in [*method.parameters(), *method.buffers()]), torch.device("cpu"))


def open_stream(
    methods: Sequence[Method], domains: Mapping[str, Data], *, batch_size: int | None, limit: int | None, seed: int
) -> Stream:
    """The stream for methods that share one model. Each method is tried on each domain before any is played."""
    batch_size = None if batch_size is None else whole_number("batch size", batch_size)
    limit = None if limit is None else whole_number("limit", limit)
    seed = whole_number("seed", seed, least=0)
    if not isinstance(domains, Mapping) or not domains:
        raise ShiftplugError("domains must be a non-empty mapping from names to Datasets; see load_domains")
    classifiers = (module for module in methods[0].modules() if isinstance(module, Classifier))
    wanted = next((classifier.preprocessing for classifier in classifiers), Preprocessing())

    opened = []
    for index, (name, data) in enumerate(domains.items()):
        with seeded(seed, 0, index):
            images = as_image_set(data)
            images = images.fitted(wanted if wanted.size else replace(images.preprocessing, channels=wanted.channels))
            rows = images.order()[:limit]
            images.check(rows)
            sample = images.batch(rows[:1])
            outputs = min(_outputs(method, sample, name) for method in methods)
        _, channels, height, width = sample.shape
        batch_size = batch_size or _BATCH_SIZES[choose_preset((channels, height, width))]
        opened.append(Domain(str(name), _labelled_for(images, outputs, name), rows.split(batch_size)))
    assert batch_size is not None
    return Stream(opened, batch_size, limit, seed)


def _outputs(method: Method, sample: Tensor, domain: str) -> int:
    """Try the method on one image, without adapting, and count its classes."""
    try:
        with torch.no_grad():
            return method.predict(sample.to(device_of(method))).shape[1]
    except ShiftplugError:
        raise
    except Exception as error:
        shape = " x ".join(map(str, sample.shape[1:]))
        raise ShiftplugError(f"the model cannot take the {shape} images of {domain!r}: {brief(error)}") from error


def _labelled_for(images: ImageSet, outputs: int, domain: str) -> ImageSet:
    if isinstance(images, FolderSet):
        if len(images.numbers) == outputs:
            return images.renumbered()
        if len(images.numbers) < outputs and images.labelled_by_place:
            warnings.warn(
                f"the model has {outputs} classes but the data has {len(images.numbers)} class folders, which are "
                "labelled from 0 in name order; if that is wrong, name each folder by its label",
                stacklevel=1,
            )
    if (highest := int(images.labels.max())) >= outputs:
        raise ShiftplugError(f"{domain!r} has the label {highest}, but the model has only {outputs} classes")
    return images
