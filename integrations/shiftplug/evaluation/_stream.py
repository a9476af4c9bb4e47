"""Turns domains into the stream that a method is played, and refuses beforehand what could not be played."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shiftplug._errors import ShiftplugError, brief
from shiftplug._method import Method
from shiftplug._runtime import seeded
from shiftplug.data._folders import FolderSet
from shiftplug.data._preprocessing import Preprocessing
from shiftplug.data._sets import ImageSet
from shiftplug.data._wrap import Data, as_image_set
from shiftplug.models._classifier import Classifier


@dataclass(frozen=True)
class Domain:
    name: str
    data: ImageSet
    rows: Tensor  # those that are played, in their order

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        return ((self.data.batch(rows), self.data.labels[rows]) for rows in self.rows.split(size))


def device_of(method: Method) -> torch.device:
    return next((t.device for t in [*method.parameters(), *method.buffers()]), torch.device("cpu"))


def open_stream(methods: Sequence[Method], domains: Mapping[str, Data], limit: int | None, seed: int) -> list[Domain]:
    """The stream for methods that share one model."""
    if not isinstance(domains, Mapping) or not domains:
        raise ShiftplugError("domains must be a non-empty mapping from names to Datasets; see load_domains")
    classifiers = (module for module in methods[0].modules() if isinstance(module, Classifier))
    wanted = next((classifier.preprocessing for classifier in classifiers), Preprocessing())
    stream = []
    for index, (name, data) in enumerate(domains.items()):
        with seeded(seed, 0, index):
            images = as_image_set(data)
            images = images.fitted(wanted if wanted.size else replace(images.preprocessing, channels=wanted.channels))
            rows = images.order()[:limit]
            images.check(rows)
            outputs = min(_outputs(method, images.batch(rows[:1]), name) for method in methods)
        stream.append(Domain(str(name), _labelled_for(images, outputs, name), rows))
    return stream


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
